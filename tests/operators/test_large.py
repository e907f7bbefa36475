"""Sizes that take the parallel and long-row paths, on each instruction set and thread count."""

import functools

import pytest
import torch

from torchsparsefix import ops
from torchsparsefix._primitives import backends

from ..support.samples import PLAIN_FORMS, arrays
from ..support.settings import instruction_sets, threads

ROWS, COLS = 600, 900


@functools.cache
def matrix(seed, dtype):
    """Empty rows, short rows and full ones, of a magnitude that no sum overflows."""
    generator = torch.Generator().manual_seed(seed)
    density = torch.rand(ROWS, 1, generator=generator) ** 6
    density[::7], density[5] = 0, 1
    stored = torch.rand(ROWS, COLS, generator=generator) < density
    values = torch.randn(ROWS, COLS, generator=generator)
    return ((values if dtype.is_floating_point else values * 50) * stored).to(dtype)


def shuffled_with_duplicates(dense):
    """Each entry in two parts that add up exactly."""
    a = dense.to_sparse()
    order = torch.randperm(2 * a._nnz(), generator=torch.Generator().manual_seed(0))
    values = torch.cat([a.values(), torch.zeros_like(a.values())])
    return torch.sparse_coo_tensor(a.indices().repeat(1, 2)[:, order], values[order], dense.shape)


CALLS = {
    "add": lambda a, b, x: a + b,
    "mul": lambda a, b, x: a * b,
    "scale": lambda a, b, x: a * x[:, 0],
    "spmm": lambda a, b, x: a @ x,
    "transposed": lambda a, b, x: a.t() @ x[:ROWS],
    "vector": lambda a, b, x: a @ x[:, 0],
    "spgemm": lambda a, b, x: a @ b.t(),
    "coalesce": lambda a, b, x: a if a.layout is torch.strided else ops.coalesce(a),
}


@pytest.mark.parametrize("form", [*PLAIN_FORMS[:4], "shuffled"], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.bool], ids=str)
def test_results_match_dense_and_repeat_bit_for_bit(form, dtype, device):
    dense = matrix(1, dtype), matrix(2, dtype), matrix(3, dtype).t()[:, 5:42]
    a, b = (
        shuffled_with_duplicates(x)
        if form == "shuffled"
        else x.to_sparse(layout=form.layout, blocksize=form.block or None)
        for x in dense[:2]
    )
    operands = a.to(device), b.to(device), dense[2].to(device)
    for name, call in CALLS.items():
        if name == "spgemm" and form not in PLAIN_FORMS[:2]:
            continue  # these reach the same kernel, after conversions that the others cover
        want = call(*(x.double() for x in dense))
        want = want.to(dtype) if dtype.is_floating_point else want.long().to(dtype)
        for backend in instruction_sets(device):
            results = []
            for count in (1, 3):
                with backends.using(backend), threads(count):
                    results.append(call(*operands))
            assert all(map(torch.equal, *map(arrays, results))), (name, backend)
            tolerance = {"rtol": 1e-5, "atol": 1e-4} if dtype is torch.float32 else {}
            torch.testing.assert_close(results[0].to_dense().cpu(), want, **tolerance)
