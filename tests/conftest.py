import pytest
import torch

import torchsparsefix

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _patched_and_seeded():
    torchsparsefix.patch()
    torch.manual_seed(0)
