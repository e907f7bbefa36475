"""The grid once more, with prepared matrices for operands and PyTorch unpatched."""

import itertools

import pytest
import torch

from torchsparsefix import prepare, unpatch
from torchsparsefix._dispatch.record import OPERATORS

from ..support.samples import Sample, arrays
from .grid import ROWS, assert_values, grid

MOST_CASES = 20
NAMES = {x.name for x in OPERATORS.values() if x.mode or x.sparse_mode or x.schemas}
NAMES -= {"bmm", "fill_diagonal_"}  # a prepared matrix has no batches, and a fixed pattern


def _is_matrix(x):
    return isinstance(x, torch.Tensor) and x.layout is not torch.strided and x.dim() == 2


def _has_twin(case):
    """`prepare` sums repeats, which some calls count apart, and lists a dense dimension's zeros."""
    samples = [x for x in case.operands if isinstance(x, Sample) and _is_matrix(x.tensor)]
    return not any("repeated" in x.description or x.tensor.dense_dim() for x in samples)


def _prepared(value, made):
    if isinstance(value, list):
        return [_prepared(x, made) for x in value]
    if not _is_matrix(value) or value.dense_dim():
        return value
    made.append(prepare(value.t()).t() if value._nnz() % 2 else prepare(value))
    return made[-1]


def _cases(name, device):
    in_sparse = OPERATORS[name].sparse_mode
    for spelling, case in grid(name, "prepared", device, None if in_sparse else ("mode", "direct")):
        call = getattr(torch.sparse, in_sparse[0]) if in_sparse else spelling.call
        made = []
        # ATen's softmax has a Boolean where the function has a dtype.
        given = [x for x in case.arguments if not (in_sparse and isinstance(x, bool))]
        if _has_twin(case) and (arguments := _prepared(given, made)) and made:
            # Outside the mode, which wraps most spellings.
            yield getattr(call, "__wrapped__", call), arguments, made, case


@pytest.mark.sampled(50)
@pytest.mark.parametrize("name", [name for name in ROWS if name in NAMES])
def test_prepared_operand_gives_the_dense_values(name, device):
    unpatch()
    count = 0
    for call, arguments, made, case in itertools.islice(_cases(name, device), MOST_CASES):
        count += 1
        before = [x.clone() for p in made for x in arrays(p)]
        try:
            if isinstance(case.want, str):
                with pytest.raises((RuntimeError, IndexError), match=case.want):
                    call(*arguments, **case.options)
                continue
            got = call(*arguments, **case.options)
            got = got[0] if isinstance(got, tuple) else torch.as_tensor(got)
            assert_values(case, got)
            assert got.dtype is case.want.dtype
            if got.layout is not torch.strided:
                for index in arrays(got)[:-1]:
                    index.fill_(-1)
            assert all(map(torch.equal, before, (x for p in made for x in arrays(p))))
        except BaseException as error:
            raise AssertionError(f"{call}{case}: {error}") from error
    assert count > 0
