"""An encoder of context windows that convolves over time, with speaker augmentation."""

import numpy as np
import torch
from torch import Tensor, nn

from coview.data.dataset import MultiViewDataset
from coview.estimators.linear import LinearCCA
from coview.nn import ContrastiveLoss, Traits
from coview.nn.losses import compute_optimal_variances
from coview.preprocessing import Lags

_AUGMENTATIONS_PER_BATCH = 16
# In standard deviations: how much a simulated speaker mixes each column with the others, and shifts it.
_SPEAKER_MIXING_STD = 0.7
_SPEAKER_SHIFT_STD = 0.2


class WindowEncoder(nn.Module):
    """A linear map of a window, plus convolutions over its frames whose output is initially zero.

    A change of speaker is roughly an affine map of the columns that is the same for all frames, so
    training applies a random one to each window.

    Args:
        weights: The linear map's initial weights, shaped (frames, columns, components).
        channels: The output channels of the two convolutions.
    """

    traits = Traits(output="last", shortcut="linear")

    def __init__(self, weights: Tensor, channels: tuple[int, int] = (64, 32)) -> None:
        super().__init__()
        n_frames, self.n_columns, n_components = weights.shape
        fine, coarse = channels
        self.convolutions = nn.Sequential(
            nn.Conv1d(self.n_columns, fine, 3, padding=1),
            nn.GELU(),
            nn.Conv1d(fine, coarse, 3, stride=2, padding=1),
            nn.GELU(),
            nn.Flatten(),
        )
        self.last = nn.Linear(coarse * ((n_frames + 1) // 2), n_components, bias=False)
        self.linear = nn.Linear(n_frames * self.n_columns, n_components)
        self.linear.weight.data = weights.flatten(0, 1).T.float().contiguous()
        nn.init.zeros_(self.last.weight)

    def forward(self, windows: Tensor) -> Tensor:
        frames = windows.unflatten(1, (-1, self.n_columns))
        if self.training:
            noise = torch.randn(_AUGMENTATIONS_PER_BATCH, self.n_columns, self.n_columns).to(frames)
            mixings = noise * _SPEAKER_MIXING_STD / self.n_columns**0.5
            chunks = zip(frames.chunk(_AUGMENTATIONS_PER_BATCH), mixings, strict=False)
            frames = torch.cat([chunk + chunk @ mixing for chunk, mixing in chunks])
            frames = frames + _SPEAKER_SHIFT_STD * torch.randn_like(frames[:, :1])
        return self.linear(frames.flatten(1)) + self.last(self.convolutions(frames.mT))


def make_window_encoders(
    dataset: MultiViewDataset, lags: Lags, n_components: int, seed: int
) -> list[WindowEncoder]:
    """Return an encoder per view, initialised with the linear CCA of the windows."""
    linear = LinearCCA(n_components, preprocess=lags).fit(dataset)
    correlations = torch.from_numpy(np.clip(linear.correlations_, 0.05, 0.9))
    gains = compute_optimal_variances(ContrastiveLoss(), correlations).sqrt()
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return [WindowEncoder(torch.from_numpy(linear.weights_by_lag(view)[1]) * gains) for view in (0, 1)]
