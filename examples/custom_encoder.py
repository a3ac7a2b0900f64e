"""Images with a custom encoder: fit, save, and pass the encoder again when loading."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import coview
from coview.datasets.noisy_digits import pair_digits

torch.manual_seed(0)
digits = load_digits()
pairs = pair_digits(digits.images / 16, digits.target, np.random.default_rng(0))
X, Y = pairs.rotated[:, None], pairs.noisy[:, None]


def make_encoder():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 9),
    )


# Each view trains a separate copy of the module.
model = coview.DCCA(9, encoder=make_encoder(), max_epochs=20, random_state=0).fit(X[:1500], Y[:1500])
model.save("digits.coview")

model = coview.load("digits.coview", encoder=make_encoder())
print("held-out correlations:", model.correlations(X[1500:], Y[1500:]).round(2))
