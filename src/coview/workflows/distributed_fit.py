"""Data-parallel fitting under `torchrun`."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import distributed

from coview.checks.runner import DataChecks
from coview.data.dataset import MultiViewDataset
from coview.estimators import make_model
from coview.evaluation.heldout import MAX_REFIT_PAIRS
from coview.evaluation.selection import with_default_preprocessing
from coview.preprocessing.step import parse_preprocess
from coview.runtime.distributed import ProcessGroup
from coview.workflows.scoring import cross_validate_model


def fit_distributed(
    dataset: MultiViewDataset,
    method: str,
    n_components: int,
    params: dict[str, Any],
    allow: Sequence[str],
    seed: int,
    report: Callable[[str], object],
) -> tuple[Any, dict[str, Any]]:
    """Fit with one shard of the rows per rank. Returns the model and a summary, with metrics on rank 0."""
    # NCCL requires one GPU per local process.
    has_gpu_per_rank = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    distributed.init_process_group("cpu:gloo,cuda:nccl" if has_gpu_per_rank else "gloo")
    try:
        group = ProcessGroup(distributed=True)
        params = with_default_preprocessing(params)
        # Every rank checks the same rows, and so gets the same result.
        with group.propagate_errors():
            rng = np.random.default_rng(seed)
            checks = DataChecks.from_dataset(dataset, MAX_REFIT_PAIRS, rng, params, allow)
            pipelines = parse_preprocess(params["preprocess"], len(dataset.sources))
            training = checks.get_training_dataset()
        for note in checks.notes if group.rank == 0 else ():
            report(note)
        params |= {"distributed": True, "preprocess": checks.build_preprocess_param(pipelines)}
        shard = np.array_split(np.arange(len(training)), group.world_size)[group.rank]
        model = make_model(method, n_components=n_components, **params).fit(training.select_rows(shard))
    finally:
        distributed.destroy_process_group()
    model.set_params(distributed=False)
    heldout = cross_validate_model(model, dataset, allow, seed, report) if group.rank == 0 else None
    return model, {"method": method, "heldout": heldout}
