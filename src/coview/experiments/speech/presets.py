"""Each row's hyperparameter grids, which are searched on each fold's tuning speakers."""

from typing import Any

from coview.experiments.speech.tandem import PAPER_WIDTH, WINDOW_ENCODER, SpeechSettings

#: The phone error rates on XRMB, in percent, of the authors' poster.
PAPER_ERRORS = {
    "mfcc": 34.8,
    "splitae": 29.0,
    "corrae": 30.6,
    "distae": 33.2,
    "cca": 26.7,
    "kcca": 26.0,
    "dcca": 24.8,
    "dccae": 24.3,
}
BIGRAM_WEIGHTS = (0, 2, 5, 10, 20)
WINDOW_WIDTHS = (PAPER_WIDTH, 21, 41, 61)

# Validation frames of the training speakers do not predict the error on new speakers: no early stopping.
_DCCA_PARAMS: dict[str, Any] = {
    "encoder": WINDOW_ENCODER,
    "solver": "contrastive",
    "learning_rate": 4e-3,
    "input_noise": 0.2,
    "input_dropout": 0,
    "batch_size": 256,
    "max_epochs": 5,
    "early_stopping": False,
}
_AUTOENCODER_PARAMS: dict[str, Any] = {
    "hidden_layer_sizes": (256,),
    "activation": "tanh",
    "batch_norm": False,
    "input_noise": 0,
    "input_dropout": 0,
    "batch_size": 1000,
    "learning_rate": 1e-3,
    "max_epochs": 3,
}
_METHOD_PARAMS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("splitae", "corrae", "distae"), _AUTOENCODER_PARAMS),
    "kcca": {"kernel": ("rbf", "linear"), "rank": (1000, 450)},
    "dcca": _DCCA_PARAMS,
    "autocca": {"members": ["linear", "kernel", "stacked"]},
    "dccae": _DCCA_PARAMS | {"hidden_layer_sizes": (128,), "reconstruction_batch_size": 64},
}


def get_preset_settings(method: str) -> SpeechSettings:
    return SpeechSettings((_METHOD_PARAMS.get(method, {}),), width=WINDOW_WIDTHS)
