"""Limits on memory, model size and sample sizes, and the exception for an interrupted fit."""

from pathlib import Path
from typing import Any

#: Rows are read and transformed in blocks of about this many values.
BLOCK_VALUES = 2**22
#: The maximum feature count of a view whose covariance is formed.
MAX_FEATURES = 20_000
#: The largest network, in parameters, that `hidden_layer_sizes` may describe.
MAX_PARAMETERS = 2 * 10**9
#: Every per-level or per-cluster statistic in a model covers at least this many training rows.
MIN_GROUP_SIZE = 5
#: Cross-validation on fewer rows cannot tell two candidates apart, so the default is used.
MIN_ROWS_TO_SELECT = 30
#: A subsample that estimates a correlation to 0.02, and one that also resolves the weak directions.
SMALL_SAMPLE_ROWS, LARGE_SAMPLE_ROWS = 3000, 20_000
#: The row limit of a held-out score whose cost is linear in the rows, and of one whose cost is quadratic.
MAX_SCORED_ROWS, MAX_PAIRWISE_ROWS = 10_000, 2000
_CGROUP_MEMORY_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


class TrainingInterrupted(KeyboardInterrupt):
    """Ctrl-C stopped a deep fit; `model` is the estimator, fitted with its best state so far."""

    def __init__(self, model: Any) -> None:
        super().__init__("Training was interrupted; the estimator holds its best state so far.")
        self.model = model


def get_block_row_count(width: int) -> int:
    """Return the number of rows of `width` values in a block."""
    return max(16, BLOCK_VALUES // max(width, 1))


def check_memory(required_bytes: int, job: str, remedy: str) -> None:
    """Raise if `required_bytes` exceeds the memory limit of the machine, the container or the process."""
    import psutil

    limits = [psutil.virtual_memory().total]
    if hasattr(psutil, "RLIMIT_AS"):
        limits += [psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    cgroup_limit = (
        _CGROUP_MEMORY_LIMIT_PATH.read_text().strip() if _CGROUP_MEMORY_LIMIT_PATH.is_file() else ""
    )
    if cgroup_limit.isdigit():
        limits.append(int(cgroup_limit))
    available_bytes = min(limit for limit in limits if limit > 0)
    if required_bytes > available_bytes:
        raise ValueError(
            f"{job} needs about {required_bytes / 1e9:.1f} GB, but the memory limit is "
            f"{available_bytes / 1e9:.1f} GB. {remedy}"
        )
