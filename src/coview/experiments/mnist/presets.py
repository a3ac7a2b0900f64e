"""Each preset's hyperparameter candidates, which are selected on the tuning split."""

from typing import Any, Literal

Preset = Literal["quick", "paper", "best"]

#: The SVM errors, in percent, of the authors' poster.
PAPER_ERRORS = {
    "raw": 13.1,
    "splitae": 11.9,
    "corrae": 12.9,
    "distae": 16.0,
    "cca": 19.6,
    "kcca": 4.5,
    "dcca": 2.9,
    "dccae": 2.2,
}
N_COMPONENTS = 10
#: The presets were tuned on the pairs of seed 0.
PAIRS_SEED = 1
QUICK_RAW_LABEL_COUNT = 10_000

# The authors' released networks, on unscaled pixels and without augmentation.
_PAPER_NETWORK_PARAMS = {
    "scale": False,
    "encoder": "mlp",
    "hidden_layer_sizes": (1024, 1024, 1024),
    "activation": "logistic",
    "batch_norm": False,
    "batch_size": 800,
    "input_noise": 0,
    "input_dropout": 0,
    "init": "glorot",
    "optimizer": "sgd",
    "momentum": 0.99,
    "schedule": "constant",
    "learning_rate": 0.01,
    "weight_decay": 2e-4,
    "precision": "float32",
}
_PAPER_CCA_PARAMS = {"solver": "trace", "reg": 1e-4, "early_stopping": "loss"}
_PAPER_DECODER_PARAMS = {"decoder": "bounded", "pretraining_epochs": 5}
# The authors released no recipe for these. They need no large batch, and their loss is flat after 6 epochs.
_AUTOENCODER_PARAMS = _PAPER_DECODER_PARAMS | {"batch_size": 100, "max_epochs": 6}
#: What each deep method adds to the network. An epoch has 61 steps of 800 rows.
PAPER_METHOD_PARAMS: dict[str, dict[str, Any]] = {
    "dcca": _PAPER_CCA_PARAMS | {"max_epochs": 50},
    "dccae": _PAPER_CCA_PARAMS
    | _PAPER_DECODER_PARAMS
    | {"reconstruction_batch_size": 100, "reconstruction_weight": 1e-3, "max_epochs": 115},
    "splitae": _AUTOENCODER_PARAMS | {"n_components": 50, "reconstruction_weight": 0.03},
    "corrae": _AUTOENCODER_PARAMS | {"n_components": 50, "reconstruction_weight": 0.3, "learning_rate": 1e-3},
    "distae": _AUTOENCODER_PARAMS | {"n_components": 20, "reconstruction_weight": 0.03},
}
# The noisy view's noise is the same in every epoch, so it needs stronger augmentation against overfitting.
_LONG_RUN_PARAMS = {
    "activation": "gelu",
    "input_noise": (0.35, 0.8),
    "input_dropout": (0.3, 0.2),
    "batch_size": 512,
    "max_epochs": 80,
}
_LONG_IMAGE_RUN_PARAMS = {"activation": "gelu", "input_noise": (0.13, 0.6), "max_epochs": 25}


def get_candidate_params(method: str, preset: Preset, images: bool) -> list[dict[str, Any]]:
    """Return the parameter sets to try for one method."""
    if method == "autocca":
        return [{"members": ["linear", "kernel"]} if preset == "quick" else {}]
    if method == "cca":
        paper_params = {"scale": False, "reg": (0.01, 100)}
        return [paper_params] if preset == "paper" else [{}, paper_params]
    if method == "kcca":
        # A wide kernel suits the noisy view, whose distances are mostly noise.
        bandwidths: dict[str, Any] = {"gamma": (0.0022, 0.0003)}
        if preset == "quick":
            return [bandwidths | {"rank": 2000}]
        # reg="auto" selects these ridges at rank 6,000; at 10,000 its search would take minutes.
        return [bandwidths | {"rank": (10_000, 2000), "reg": (1e-5, 2e-6)}]
    if preset == "paper":
        return [_PAPER_NETWORK_PARAMS | PAPER_METHOD_PARAMS[method]]
    short_run: dict[str, Any] = {"max_epochs": 3 if images else 10}
    if method not in ("dcca", "dccae"):
        # Reconstruction needs many more than ten components, and longer training can raise the SVM error.
        return [short_run | {"n_components": 50}]
    if preset == "quick":
        return [short_run]
    # Ten classes have nine canonical components, and weighting keeps the tenth out of the clustering.
    cca_params = {"solver": "ey", "correlation_power": 1}
    if method == "dccae":
        return [cca_params]
    return [cca_params | (_LONG_IMAGE_RUN_PARAMS if images else _LONG_RUN_PARAMS)]
