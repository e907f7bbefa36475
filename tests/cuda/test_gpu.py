"""What only the CUDA kernels promise. Those tests that need no stream also run on the host shim."""

import re
from itertools import islice

import pytest
import torch

from torchsparsefix._primitives import facts, faults, reference

from ..kernels.corruptions import broken, replaced
from ..kernels.samples import (
    FORMS,
    SAMPLES,
    assert_same,
    computed,
    expected,
    mapped,
    pattern,
    results,
    seeded,
)
from .devices import needs_gpu, on

ops = torch.ops.sparsefix

# The devices add positive terms in different orders. Indices must be equal.
ROUNDING = {torch.float32: 1e-5, torch.float64: 1e-13, torch.bfloat16: 2**-7}


def inexact(tensor):
    if not tensor.is_floating_point():
        return tensor
    return torch.rand(tensor.shape, generator=seeded(tensor.shape)).to(tensor.dtype)


@needs_gpu
@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize("name", SAMPLES)
def test_the_devices_agree_to_rounding_and_the_gpu_repeats_itself(name, dtype, gpu):
    for label, arguments in SAMPLES[name](dtype, True):
        arguments = mapped(inexact, arguments)
        actual = computed(name, on(gpu, arguments))
        assert_same(computed(name, on(gpu, arguments)), actual, label)
        for got, wanted in zip(on("cpu", actual), computed(name, arguments), strict=True):
            error = ROUNDING.get(wanted.dtype, 0)
            torch.testing.assert_close(
                got, wanted, rtol=error, atol=error, msg=lambda text, at=label: f"{at}: {text}"
            )


@needs_gpu
@pytest.mark.parametrize("name", SAMPLES)
def test_work_goes_to_the_current_stream(name, gpu):
    stream = torch.cuda.Stream()
    for label, arguments in islice(SAMPLES[name](torch.float32, False), 4):
        ready = on(gpu, arguments)
        late = mapped(torch.zeros_like, ready)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # a kernel on another stream would read the zeros
            for target, source in zip(late, ready, strict=True):
                if isinstance(target, torch.Tensor):
                    target.copy_(source)
            actual = on("cpu", computed(name, late))
        assert_same(actual, computed(name, arguments), label)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", SAMPLES)
def test_work_goes_to_the_device_of_the_operands(name, gpu):
    label, arguments = next(iter(SAMPLES[name](torch.float32, False)))
    with torch.cuda.device(0):
        actual = computed(name, on("cuda:1", arguments))
        assert torch.cuda.current_device() == 0
    assert all(result.device.index == 1 for result in actual)
    assert_same(actual, computed(name, arguments), label)


@needs_gpu
@pytest.mark.parametrize("name", [name for name in SAMPLES if not name.endswith("_add")])
def test_an_operand_left_on_the_host_is_refused(name, gpu):
    _, arguments = next(iter(SAMPLES[name](torch.float32, False)))
    for slot, item in enumerate(arguments):
        if isinstance(item, torch.Tensor):
            with pytest.raises(RuntimeError, match="device"):
                computed(name, replaced(on(gpu, arguments), slot, item))


@needs_gpu
def test_offsets_pass_32_bits(gpu):
    rows, width = 2**22 + 3, 1024
    if torch.cuda.mem_get_info()[0] < 3 * rows * width:
        pytest.skip("needs 12 GiB of free GPU memory")
    dense = torch.zeros(rows, width, dtype=torch.int8, device=gpu)
    dense[-1] = 2
    last = torch.full((2, 1), rows - 1, device=gpu)
    three = torch.full((1,), 3, dtype=torch.int8, device=gpu)
    out = ops._spmm(None, last, [rows, rows], three, dense, False)
    assert out[-1].eq(6).all() and not out[:-1].any()


@pytest.mark.parametrize("form", FORMS)
def test_an_error_names_the_array_the_position_the_value_and_the_bound(form, gpu):
    valid = tuple(pattern(form, (9, 13), 40))
    for slot, item in broken(*valid):
        if item.shape == valid[slot].shape and item.dtype == valid[slot].dtype:
            arguments = replaced(valid, slot, item)
            with pytest.raises(RuntimeError, match=re.escape(faults.pattern_fault(*arguments))):
                ops._check(*on(gpu, arguments))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("order", ["canonical", "repeats"])
def test_the_check_measures_the_longest_row(form, order, gpu):
    for shape, count, skew in (
        ((9, 13), 40, 1),
        ((700, 900), 9000, 3),
        ((1, 99), 64, 1),
        ((4, 4), 0, 1),
    ):
        p = pattern(form, shape, count, order, skew=skew)
        longest = int(reference._coordinates(*p)[0].bincount(minlength=1).max())
        assert ops._check(*on(gpu, p)) >> facts.LONGEST_SHIFT == longest + 1


def test_the_check_reports_no_longest_row_for_rows_out_of_order(gpu):
    split_row = torch.tensor([[0, 0, 1, 0, 0], [0, 1, 0, 2, 3]], device=gpu)
    assert ops._check(None, split_row, [2, 4]) == facts.VALID | facts.DISORDERED


def test_a_lack_of_memory_is_named_and_leaves_the_device_usable(gpu):
    nowhere, one = torch.zeros(2, 1, dtype=torch.int64, device=gpu), torch.ones(1, device=gpu)
    with pytest.raises(torch.OutOfMemoryError):
        ops._to_dense(None, nowhere, [2**24, 2**24], one)
    with pytest.raises(torch.OutOfMemoryError):  # in making the indices contiguous
        ops._check(None, nowhere.expand(2, 2**46), [1, 1])
    assert ops._to_dense(None, nowhere, [1, 1], one).item() == 1


@needs_gpu
@pytest.mark.parametrize("name", SAMPLES)
def test_the_reference_backend_gives_the_same_on_a_gpu(name):
    for dtype in (torch.float32, torch.bool, torch.int16, torch.bfloat16):
        for label, arguments in islice(SAMPLES[name](dtype, False), 0, None, 3):
            actual = results(name, getattr(reference, name), on("cuda", arguments))
            assert_same(actual, expected(name, arguments), f"{dtype} {label}")
