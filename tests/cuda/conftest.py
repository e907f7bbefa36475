import pytest
import torch

from torchsparsefix._primitives import backends

from .devices import CUDA_LIBRARY, EMULATED


@pytest.fixture
def gpu():
    """The device whose tensors the CUDA kernels serve."""
    if not (EMULATED or (torch.cuda.is_available() and CUDA_LIBRARY)):
        pytest.skip("needs a GPU and the CUDA library")
    with backends.gpu_route("ours"):
        yield "cpu" if EMULATED else "cuda"
