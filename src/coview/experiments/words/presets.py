"""Each row's hyperparameter grids, which are searched on the tuning data."""

import math
from typing import Any

from coview.estimators import METHODS
from coview.experiments.words.embedding_spaces import BASELINE_METHOD, CONTROL_METHOD, WordSettings

#: Spearman's rho times 100 on adjective-noun pairs, verb-object pairs and their mean, of the authors' poster.
PAPER_SCORES = {
    "raw": (45.0, 39.1, 42.1),
    "splitae": (47.0, 45.0, 46.0),
    "corrae": (43.0, 42.0, 42.5),
    "distae": (43.6, 39.4, 41.5),
    "cca": (46.6, 37.7, 42.2),
    "kcca": (46.4, 42.9, 44.7),
    "dcca": (48.5, 42.5, 45.5),
    "dccae": (49.1, 43.2, 46.2),
}

# Training processes this many pairs, so that the step count hardly depends on the dictionary's size.
_TRAINING_SAMPLE_BUDGET = 200_000
_MAX_EPOCHS = 50
# Without a decorrelation constraint, only the reconstruction keeps these methods' coordinates distinct.
_RECONSTRUCTION_WEIGHTS = {"corrae": (3, 30), "distae": (0.03, 0.3)}


def get_preset_settings(method: str, n_pairs: int, width: int) -> WordSettings:
    """Return one row's grids. CCA-based methods use their default parameters."""
    if method in (BASELINE_METHOD, CONTROL_METHOD):
        return WordSettings(n_components=(width,), truncations=(128, 200))
    if METHODS[method].canonical:
        return WordSettings()
    params: dict[str, Any] = {
        "hidden_layer_sizes": (1024,) if method == "splitae" else (512,),
        "input_noise": 0,
        "input_dropout": 0,
        "learning_rate": 2e-3,
        "batch_size": 400,
        "max_epochs": min(math.ceil(_TRAINING_SAMPLE_BUDGET / n_pairs), _MAX_EPOCHS),
    }
    weights = _RECONSTRUCTION_WEIGHTS.get(method, ("auto",))
    return WordSettings(tuple(params | {"reconstruction_weight": weight} for weight in weights))
