import pytest
import torch

import torchsparsefix

from .primitives.settings import threads

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _patched_seeded_and_serial():
    """Tests ask for threads where they need them; small tensors only wait for a busy pool."""
    torchsparsefix.patch()
    torch.manual_seed(0)
    with threads(1):
        yield
