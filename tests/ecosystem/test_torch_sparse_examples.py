"""`compat` against the signatures and the figures that torch_sparse 0.6.18 documents."""

import inspect

import pytest
import torch

from torchsparsefix import compat

DTYPES = [torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]

UNSORTED = [[1, 0, 1, 0, 2, 1], [0, 1, 1, 1, 0, 0]]
PAIRS = [[first, first + 1] for first in range(1, 7)]


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def index(device):
    return lambda data: torch.tensor(data, device=device)


@pytest.fixture
def value(device, dtype):
    return lambda data: torch.tensor(data, dtype=dtype, device=device)


def assert_equal(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_coalesce(index, value):
    result = compat.coalesce(index(UNSORTED), value(PAIRS), m=3, n=2)
    assert_equal(
        result, (index([[0, 1, 1, 2], [1, 0, 1, 0]]), value([[6, 8], [7, 9], [3, 4], [5, 6]]))
    )


def test_transpose(index, value):
    result = compat.transpose(index(UNSORTED), value(PAIRS), 3, 2)
    assert_equal(
        result, (index([[0, 0, 1, 1], [1, 2, 0, 1]]), value([[7, 9], [5, 6], [6, 8], [3, 4]]))
    )


def test_spmm(index, value):
    a = index([[0, 0, 1, 2, 2], [0, 2, 1, 0, 1]]), value([1, 2, 4, 1, 3])
    result = compat.spmm(*a, 3, 3, value([[1, 4], [2, 5], [3, 6]]))
    assert_equal(result, value([[7, 16], [8, 20], [7, 19]]))


def test_spspmm(index, value):
    a = index([[0, 0, 1, 2, 2], [1, 2, 0, 0, 1]]), value([1, 2, 3, 4, 5])
    b = index([[0, 2], [1, 0]]), value([2, 4])
    assert_equal(compat.spspmm(*a, *b, 3, 3, 2), (index([[0, 1, 2], [0, 1, 1]]), value([8, 6, 8])))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("coalesce", "index value m n op='add'"),
        ("transpose", "index value m n coalesced=True"),
        ("spmm", "index value m n matrix"),
        ("spspmm", "indexA valueA indexB valueB m k n coalesced=False"),
    ],
)
def test_parameter_names_and_defaults(name, parameters):
    ours = inspect.signature(getattr(compat, name)).parameters.values()
    assert " ".join(str(p.replace(annotation=p.empty)) for p in ours) == parameters
    assert all(p.kind is p.POSITIONAL_OR_KEYWORD for p in ours)
