import pytest
import torch

from .devices import CUDA_LIBRARY, EMULATED


@pytest.fixture
def gpu():
    """The device whose tensors the CUDA kernels serve."""
    if EMULATED:
        return "cpu"
    if not (torch.cuda.is_available() and CUDA_LIBRARY):
        pytest.skip("needs a GPU and the CUDA library")
    return "cuda"
