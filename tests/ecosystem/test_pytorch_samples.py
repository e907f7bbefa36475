"""Patched is right on PyTorch's own samples, and keeps every answer and layout that stock has."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from .pytorch_samples import SOURCES, compare


@pytest.fixture(scope="module")
def worker():
    for needed in ("numpy", "expecttest"):
        if importlib.util.find_spec(needed) is None:
            pytest.skip(f"torch.testing._internal needs {needed}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        yield pool


@pytest.mark.sampled(1)
@pytest.mark.parametrize("source", SOURCES)
def test_samples(worker, source):
    stock, patched, failures = worker.submit(compare, source).result()
    assert failures == []
    assert patched["right"] >= stock["right"] > 100
