"""Every case of the grid against its dense oracle, on every backend."""

import pytest
import torch

from torchsparsefix._primitives import backends

from ..samples import (
    COO,
    Sample,
    arrays,
    assert_canonical,
    assert_stores,
    dense_of,
    seeded,
)
from .grid import FAMILIES


def assert_values(case, got):
    rounded = "mean" in case.operands[-1:]
    tolerance = {} if rounded else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(dense_of(got), case.want, **tolerance)


def _storages(tensor):
    return {array.untyped_storage().data_ptr() for array in arrays(tensor) if array.numel()}


def check(case):
    inputs = [operand.tensor for operand in case.operands if isinstance(operand, Sample)]
    before = [array.clone() for tensor in inputs for array in arrays(tensor)]
    if case.want is None:
        with pytest.raises(RuntimeError):
            case.run()
    else:
        got = case.run()
        assert_values(case, got)
        assert (got.layout is torch.strided) == (case.stored is None)
        if not (case.name == "coalesce" and got is inputs[0]):
            assert not _storages(got) & set().union(*map(_storages, inputs))
        if case.stored is None:
            assert got.is_contiguous() or case.name in ("add", "sub", "ops.add")
        else:
            assert_stores(got, case.stored)
            if case.canonical or (got.layout is COO and got.is_coalesced()):
                assert_canonical(got)
    after = [array for tensor in inputs for array in arrays(tensor)]
    assert all(map(torch.equal, before, after))


@pytest.mark.parametrize("backend", backends.available())
@pytest.mark.parametrize("family", FAMILIES)
def test_result_has_dense_values_and_canonical_structure(family, backend, device):
    if device != "cpu" and backend != backends.current():
        pytest.skip("the instruction set matters only on the CPU")
    count = 0
    with backends.using(backend):
        for case in FAMILIES[family](seeded(family, backend), device):
            count += 1
            try:
                check(case)
            except BaseException as error:
                raise AssertionError(f"{case}: {error}") from error
    assert count > 200
