import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is first imported, which torch's compiler also does.
os.environ.setdefault("TRITON_INTERPRET", "1")
# ONNX Runtime sends usage reports by default.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Examples compile kernels, so their time says nothing.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(request):
    """Tests keep their kernels beside pytest's own cache, not in the user's."""
    os.environ.setdefault("GATEWISE_CACHE", str(request.config.cache.mkdir("kernels")))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def tiled(monkeypatch):
    """Any state that can be tiled is, however short its columns and its sequences."""
    monkeypatch.setattr("gatewise.nn._execution.launch.matrix_states._LEAST_HEIGHT", 1)
    monkeypatch.setattr("gatewise.nn._execution.launch.matrix_states._FEWEST_STEPS", 1)


@pytest.fixture
def set_threads():
    """Sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
