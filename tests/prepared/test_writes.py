"""A write through any alias of a prepared matrix arrives, or raises and changes nothing."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchsparsefix import prepare
from torchsparsefix.nn import SparseLinear

from .common import A, B

VIEWS = {
    "itself": lambda a: a,
    "data": lambda a: a.data,
    "detach": lambda a: a.detach(),
    "t": lambda a: a.t(),
    "t of t": lambda a: a.T.mT,
    "mH": lambda a: a.mH,
    "permute": lambda a: a.permute(1, 0),
    "all rows": lambda a: a[:],
    "contiguous": lambda a: a.contiguous(),
    "parameter": lambda a: nn.Parameter(a, requires_grad=False),
}
SLICES = {
    "rows": lambda a: a[1:],
    "row": lambda a: a[0],
    "column": lambda a: a[:, 0],
    "reshape": lambda a: a.reshape(2, 8),
    "unsqueeze": lambda a: a.unsqueeze(0),
    "split": lambda a: a.split(2)[0],
    "unbind": lambda a: a.unbind()[0],
}
WRITES = {
    "mul_": lambda a: a.mul_(2),
    "zero_": lambda a: a.zero_(),
    "copy_": lambda a: a.copy_(a * 3),
}


@pytest.fixture(params=["matrix", "layer"])
def read(request):
    """A function that gives the matrix which is written to."""
    p, layer = prepare(A.to_sparse()), SparseLinear(A)
    with torch.no_grad():
        yield (lambda: p) if request.param == "matrix" else (lambda: layer.weight)


@pytest.mark.parametrize("view", VIEWS)
def test_a_write_through_a_view_arrives(view, read):
    dense = A.clone()
    for name in ("mul_", "copy_", "zero_"):
        for a in (read(), dense):
            WRITES[name](VIEWS[view](a))
        assert_close(read().to_dense(), dense)


@pytest.mark.parametrize("view", SLICES)
def test_a_write_through_a_slice_raises(view, read):
    p = read()
    for write in WRITES.values():
        with pytest.raises(RuntimeError, match="is a slice"):
            write(SLICES[view](p))
    assert_close(read().to_dense(), A)


@pytest.mark.parametrize("other", [B, torch.eye(4)], ids=["same count", "fewer"])
@pytest.mark.parametrize("view", VIEWS)
def test_another_pattern_reaches_every_alias(view, other):
    p, dense = prepare(A.to_sparse()), A.clone()
    earlier = p.t()
    VIEWS[view](p).copy_(prepare(other.to_sparse()))
    VIEWS[view](dense).copy_(other)
    assert_close((p @ torch.eye(4), earlier.to_dense()), (dense, dense.T))


def test_another_pattern_is_refused_for_values_that_are_another_tensor_s():
    layer, values = SparseLinear(A), torch.ones(5)
    for p in (layer.weight.data, layer.weight.data.t(), layer.weight.with_values(values)):
        with pytest.raises(RuntimeError, match="would change the pattern"):
            p.copy_(torch.eye(4).to_sparse())
    assert_close((layer.weight.to_dense(), values), (A, torch.ones(5)))


def test_initialisers_reach_the_values_of_a_layer():
    layer = SparseLinear(A)
    nn.init.normal_(layer.weight, 5.0, 1e-9)
    assert_close(layer.values, torch.full((5,), 5.0))
    layer.weight.data.fill_(2)
    assert_close(layer.weight.to_dense(), 2 * A.sign())
    nn.init.xavier_uniform_(layer.weight)
    assert layer.values.abs().max() < 1
    nn.init.kaiming_normal_(layer.weight)
    nn.init.trunc_normal_(layer.weight, 0.0, 1.0, -0.5, 0.5)
    assert 0 < layer.values.abs().max() <= 0.5
