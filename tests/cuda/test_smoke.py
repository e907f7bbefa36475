"""The first tests to run on a GPU: every kernel against the reference, and a model that trains."""

import os
from itertools import islice
from pathlib import Path

import pytest
import torch

import torchsparsefix
from examples import gcn

from ..kernels.samples import SAMPLES, assert_same, computed, dtypes_of, expected
from .devices import EMULATED, on

# A folder with cora.mtx.gz, cora_features.mtx.gz and cora_labels.txt.
DATA = os.environ.get("TORCHSPARSEFIX_TEST_DATA")


@pytest.mark.parametrize("name", SAMPLES)
def test_a_kernel_equals_the_reference(name, gpu):
    for dtype in {torch.float32, torch.bool}.intersection(dtypes_of(name)):
        for label, arguments in islice(SAMPLES[name](dtype, False), 0, None, 5):
            assert_same(computed(name, on(gpu, arguments)), expected(name, arguments), label)


def test_a_graph_network_trains_as_on_stock(gpu):
    files = ("cora.mtx.gz", "cora_features.mtx.gz", "cora_labels.txt")
    data = gcn.load(*(Path(DATA, name) for name in files)) if DATA else gcn.generate()
    data, epochs = gcn.Dataset(*on(gpu, data)), 2 if EMULATED else 200
    with torch.device(gpu):
        patched = gcn.train(data, epochs)
        with torchsparsefix.unpatched():
            stock = gcn.train(data, epochs)
    print(f"test accuracy: {patched.accuracy:.1%} patched, {stock.accuracy:.1%} on stock")
    torch.testing.assert_close(patched.losses[:20], stock.losses[:20], rtol=1e-3, atol=0)
    assert patched.accuracy == pytest.approx(stock.accuracy, abs=0.02)
    assert EMULATED or patched.accuracy > 0.7
