"""Training cca-zoo's deep models, with its fastest input path."""

import logging
import warnings

import lightning
import numpy as np
import torch
from cca_zoo import deep

from coview import LinearCCA
from coview.training.config import has_bfloat16


class TensorBatchLoader:
    """Shuffled batches by indexing whole tensors, which is faster than cca-zoo's row-by-row Dataset."""

    def __init__(self, views, size):
        self.views, self.size = views, size

    def __len__(self):
        return len(self.views[0]) // self.size

    def __iter__(self):
        for rows in torch.randperm(len(self.views[0]))[: len(self) * self.size].view(-1, self.size):
            yield {"views": [view[rows] for view in self.views]}


class OneCycleSchedule(lightning.Callback):
    """The schedule that coview uses, as cca-zoo's constant rate is a handicap on a short run."""

    def __init__(self, peak, steps):
        self.peak, self.steps = peak, steps

    def on_train_batch_start(self, trainer, *_):
        progress = (trainer.global_step + 1) / self.steps
        trainer.optimizers[0].param_groups[0]["lr"] = self.peak * min(progress / 0.15, (1 - progress) / 0.85)


def train_model(
    name, encoders, views, *, epochs, batch_size, tuned=False, device="cpu", peak_rate=None, **params
):
    """Train one of cca-zoo's models and return it. By default its loader and learning rate are used.

    `tuned` gives it the faster loader, and bfloat16 where the hardware has it.
    """
    warnings.simplefilter("ignore")
    for logger in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    model = getattr(deep, name)(params.pop("n_components", 10), encoders, **params)
    if tuned:
        loader = TensorBatchLoader([torch.from_numpy(view).to(device) for view in views], batch_size)
    else:
        loader = torch.utils.data.DataLoader(
            deep.MultiviewDataset(views), batch_size, shuffle=True, drop_last=True
        )
    lightning.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=epochs,
        precision="bf16-mixed" if tuned and has_bfloat16(torch.device(device)) else 32,
        callbacks=[OneCycleSchedule(peak_rate, epochs * len(loader))] if peak_rate else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, loader)
    return model.eval()


def encode_rows(model, rows, view=0):
    with torch.inference_mode():
        return np.vstack([model.encoders[view](part).numpy() for part in torch.from_numpy(rows).split(500)])


def make_canonical_transform(model, views):
    """Return a map from view 0 to canonical variates, by a CCA of the training embeddings."""
    embeddings = [encode_rows(model, rows, view) for view, rows in enumerate(views)]
    cca = LinearCCA(embeddings[0].shape[1], reg=1e-6).fit(*embeddings)
    return lambda rows: cca.transform(encode_rows(model, rows))
