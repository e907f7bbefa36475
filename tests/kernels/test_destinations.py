"""`_spmm_add` writes where it should, whatever `out` looks like and whatever it shares."""

import pytest
import torch

from torchsparsefix._primitives import reference

from .samples import (
    FORMS,
    SAMPLES,
    assert_same_bits,
    computed,
    entries,
    inexact,
    mapped,
    numbers,
    pattern,
)

ops = torch.ops.sparsefix


@pytest.mark.parametrize("layout", ["transposed", "spaced"])
def test_out_may_have_any_strides_and_its_gaps_are_left_alone(layout, device):
    for label, arguments in SAMPLES["_spmm_add"](torch.float32, False):
        arguments = mapped(lambda tensor: inexact(tensor).to(device), arguments)
        rows, width = arguments[0].shape
        if layout == "transposed":
            out, gaps = torch.ones(2, width, rows, device=device).mT
        else:
            out, gaps = torch.ones(rows, width, 2, device=device).unbind(2)
        ops._spmm_add(out.copy_(arguments[0]), *arguments[1:])
        assert_same_bits((out,), computed("_spmm_add", arguments), label)
        assert (gaps == 1).all(), label


@pytest.mark.parametrize("count", [40, 3000])
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("shared", ["dense", "transposed dense", "values", "indices"])
@pytest.mark.parametrize("form", FORMS)
def test_every_operand_is_read_before_out_changes(form, shared, transpose, count, device):
    p = pattern(form, (300, 300), count)
    dtype = p.indices.dtype
    out, dense = (numbers(dtype, 300, 300, seed=seed).to(device) for seed in range(2))
    pointers, indices, shape, values = mapped(
        lambda tensor: tensor.to(device), (*p, numbers(dtype, entries(p)))
    )
    if shared == "values":
        values = out.view(-1)[: entries(p)]
    elif shared == "indices":
        indices = out.view(-1)[: indices.numel()].view_as(indices).copy_(indices)
    else:
        dense = out if shared == "dense" else out.t()
    arguments = (out, pointers, indices, shape, values, dense, transpose, 1.0)
    copies = mapped(lambda tensor: tensor.to("cpu", copy=True), arguments)
    reference._spmm_add(*copies)
    ops._spmm_add(*arguments)
    assert torch.equal(out.cpu(), copies[0])


@pytest.mark.parametrize("count", [20, 500])
@pytest.mark.parametrize("form", FORMS)
def test_rows_without_entries_keep_their_bits(form, count, device):
    p = pattern(form, (600, 50), count)
    empty = torch.ones(600, dtype=torch.bool).index_fill_(0, reference._coordinates(*p)[0], False)
    arguments = (torch.full((600, 3), -0.0), *p, torch.ones(entries(p)), torch.ones(50, 3))
    (out,) = computed("_spmm_add", (*mapped(lambda x: x.to(device), arguments), False, 1.0))
    assert torch.equal(out.signbit().all(1).cpu(), empty)


@pytest.mark.parametrize("strides", [(0, 1), (1, 0), (1, 1), (2, 1), (2, 4)], ids=str)
def test_out_must_not_overlap_itself(strides):
    block, p = torch.zeros(20), pattern("int64", (3, 3), 5)
    operands = (*p, torch.ones(entries(p)), torch.ones(3, 3), False, 1.0)
    with pytest.raises(RuntimeError, match="the elements of out must not overlap"):
        ops._spmm_add(block.as_strided((3, 3), strides), *operands)
    assert not block.any()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.complex64], ids=str)
def test_only_real_floats_take_an_alpha(dtype):
    p, out = pattern("int64", (3, 3), 5), torch.zeros(3, 3, dtype=dtype)
    values = torch.ones(entries(p), dtype=dtype)
    with pytest.raises(RuntimeError, match="alpha must be 1"):
        ops._spmm_add(out, *p, values, torch.ones_like(out), False, 2.0)
    with pytest.raises(RuntimeError, match="alpha must be 1"):
        ops._scatter_add(out, *p, values, 2.0)
    assert not out.any()
