"""A pytest plugin that puts the emulated CUDA kernels in the place of the CPU ones."""

import contextlib
import os

import pytest
import torch

from torchsparsefix._primitives import backends
from torchsparsefix._primitives.schemas import SCHEMAS

from .emulation import LIBRARY_VARIABLE, ROOT


def pytest_configure(config):
    torch.ops.load_library(os.environ[LIBRARY_VARIABLE])
    for name in SCHEMAS:
        table = torch._C._dispatch_dump(f"sparsefix::{name}").splitlines()
        active = next(line for line in table if line.startswith("CPU:"))
        assert ".cu:" in active, active
    # The instruction sets of the CPU library would only repeat each test on the same kernels.
    only = [backends.current()]
    backends.available = lambda: ["reference", *only]
    # Whole calls take the GPU's routes, on which stock's CPU kernels stand in for its CUDA ones.
    routes = contextlib.ExitStack()
    routes.enter_context(backends.emulated_gpu(None))
    config.add_cleanup(routes.close)


@pytest.fixture(autouse=True)
def _our_kernels(request):
    """The default route takes PyTorch's kernels first, which would leave ours untested."""
    is_ours = (
        request.path.is_relative_to(ROOT / "tests") and request.path.stem != "test_everyday_calls"
    )
    with backends.gpu_route("ours") if is_ours else contextlib.nullcontext():
        yield
