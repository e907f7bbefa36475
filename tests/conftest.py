import pytest
import torch

import torchsparsefix
from torchsparsefix._primitives import backends

from .support.sampling import leave_the_rest_to_the_sweeps
from .support.settings import threads

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by mark
def pytest_collection_modifyitems(items):
    leave_the_rest_to_the_sweeps(items)


@pytest.fixture(params=DEVICES)
def device(request):
    """On a GPU, with our kernels. tests/cuda/test_everyday_calls.py has the routes to stock's."""
    with backends.gpu_route("ours"):
        yield request.param


@pytest.fixture(autouse=True)
def _patched_seeded_and_serial():
    """Tests ask for threads where they need them; small tensors only wait for a busy pool."""
    torchsparsefix.patch()
    torch.manual_seed(0)
    with threads(1):
        yield
