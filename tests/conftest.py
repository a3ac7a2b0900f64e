import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_dir():
    """The directory of real datasets, from the environment variable COVIEW_DATA."""
    if not (directory := os.environ.get("COVIEW_DATA")):
        pytest.skip("COVIEW_DATA is not set")
    return Path(directory)
