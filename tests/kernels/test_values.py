"""Every native kernel equals the reference, whatever the dtype, storage and number of threads."""

import pytest
import torch

from torchsparsefix._primitives import backends
from torchsparsefix._primitives.schemas import SCHEMAS

from ..support.settings import instruction_sets, threads
from .samples import SAMPLES, assert_same, computed, dtypes_of, expected, mapped, numbers, pattern

EVERY_DTYPE = [(name, dtype) for name in SAMPLES for dtype in dtypes_of(name)]
LARGE = [(name, torch.float32) for name in SAMPLES] + [
    ("_spmm", dtype) for dtype in (torch.bool, torch.bfloat16)
]


def on(device, arguments):
    return mapped(lambda tensor: tensor.to(device, copy=True), arguments)


def test_every_primitive_has_samples():
    assert SAMPLES.keys() == SCHEMAS.keys()


@pytest.mark.parametrize(("name", "dtype"), EVERY_DTYPE, ids=str)
def test_small_samples_equal_the_reference(name, dtype, device):
    samples = [(label, args, expected(name, args)) for label, args in SAMPLES[name](dtype, False)]
    for backend in instruction_sets(device):
        with backends.using(backend):
            for label, arguments, wanted in samples:
                assert_same(computed(name, on(device, arguments)), wanted, f"{backend}: {label}")


@pytest.mark.sampled(6)
@pytest.mark.parametrize(("name", "dtype"), LARGE, ids=str)
def test_large_samples_equal_the_reference_on_one_thread_and_on_several(name, dtype, device):
    sets = instruction_sets(device)
    for label, arguments in SAMPLES[name](dtype, True):
        wanted, arguments = expected(name, arguments), on(device, arguments)
        for backend, count in [*((backend, 1) for backend in sets), (sets[-1], 3)]:
            with backends.using(backend), threads(count):
                actual = computed(name, arguments)
            assert_same(actual, wanted, f"{backend} on {count}: {label}")


def spaced(tensor):
    """Every second element of a larger buffer, from an offset."""
    view = tensor.new_ones(*tensor.shape, 2)[..., 1]
    return view.copy_(tensor)


def reversed_strides(tensor):
    dims = list(range(tensor.dim()))[::-1]
    return tensor.permute(dims).contiguous().permute(dims)


def padded_rows(tensor):
    if tensor.dim() == 0:
        return tensor
    return tensor.new_ones(*tensor.shape[:-1], tensor.shape[-1] + 3)[..., 1:-2].copy_(tensor)


def lazily_negated(tensor):
    """The same numbers, behind the conjugate or negative bit."""
    if tensor.is_complex():
        return tensor.conj().resolve_conj().conj()
    return torch._neg_view(-tensor) if tensor.is_floating_point() else tensor


@pytest.mark.sampled(34)
@pytest.mark.parametrize("view", [spaced, reversed_strides, padded_rows, lazily_negated])
@pytest.mark.parametrize("name", SAMPLES)
def test_storage_is_irrelevant(name, view, device):
    dtypes = [d for d in (torch.float32, torch.complex128, torch.int8) if d in dtypes_of(name)]
    for dtype in dtypes:
        for label, arguments in SAMPLES[name](dtype, False):
            plain = on(device, arguments)
            assert_same(computed(name, mapped(view, plain)), computed(name, plain), label)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64], ids=str
)
@pytest.mark.parametrize("source", [(1, 1), (1, 37), (1100, 1), "transposed"], ids=str)
def test_expanded_and_transposed_dense_operands(source, dtype, device):
    p = pattern("int64", (1100, 1100), 5000)
    values, positions = numbers(dtype, p.indices.shape[0]), torch.arange(-1, 1100)
    if source == "transposed":
        dense = numbers(dtype, 37, 1100).to(device).t()
    else:
        dense = numbers(dtype, *source).to(device).expand(1100, 37)
    for name, arguments in {
        "_spmm": (*p, values, dense, False),
        "_spmm_extreme": (*p, values, dense, False, False),
        "_sddmm": (*p, dense, dense),
        "_gather": (dense, positions),
        "_segment_sum": (dense, p.indices, p.pointers),
    }.items():
        wanted = expected(name, on("cpu", arguments))
        for backend in instruction_sets(device):
            with backends.using(backend):
                actual = computed(name, mapped(lambda tensor: tensor.to(device), arguments))
            assert_same(actual, wanted, f"{backend}: {name}")


@pytest.mark.parametrize("name", SAMPLES)
def test_results_own_exact_arrays_and_inputs_are_untouched(name, device):
    for label, arguments in SAMPLES[name](torch.float32, False):
        given = on(device, arguments)
        returned = computed(name, given)
        inputs = tuple(item for item in given if isinstance(item, torch.Tensor))
        assert_same(inputs, [item for item in arguments if isinstance(item, torch.Tensor)], label)
        blocks = [item.untyped_storage().data_ptr() for item in inputs + returned if item.numel()]
        assert len(set(blocks)) == len(blocks), label
        for result in returned:
            assert result.is_contiguous(), label
            assert result.untyped_storage().nbytes() == result.nbytes, label
