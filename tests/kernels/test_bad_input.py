"""Invalid arguments raise on the CPU, and harm nothing."""

import time
from itertools import islice

import pytest
import torch

from torchsparsefix._primitives import backends
from torchsparsefix._primitives.schemas import SCHEMAS

from ..support.settings import instruction_sets, threads
from .corruptions import broken, replaced
from .samples import FORMS, SAMPLES, computed, entries, numbers, pattern, pattern_slots

ops = torch.ops.sparsefix
WITH_PATTERNS = [name for name in SCHEMAS if name not in ("_gather", "_segment_sum")]


BAD_PATTERN = "out of bounds|pointers (must|has|and indices must)|indices must be int64"


def assert_refused(name, arguments, message):
    before = arguments[0].clone() if name in ("_scatter_add", "_spmm_add") else None
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, name)(*arguments)
    assert before is None or torch.equal(arguments[0], before)


@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
@pytest.mark.parametrize("name", WITH_PATTERNS)
def test_every_broken_pattern_is_refused(name, large):
    sets = instruction_sets()
    samples = islice(SAMPLES[name](torch.float32, large), 0, None, 23 if large else 2)
    for number, (_, arguments) in enumerate(samples):
        with backends.using(sets[number % len(sets)]), threads(2):
            for slot in pattern_slots(arguments):
                for offset, item in broken(*arguments[slot : slot + 3]):
                    assert_refused(name, replaced(arguments, slot + offset, item), BAD_PATTERN)


@pytest.mark.parametrize(
    "name", [n for n in WITH_PATTERNS if "values" in SCHEMAS[n] or n == "_sddmm"]
)
def test_values_and_dense_operands_of_the_wrong_length_or_dtype_are_refused(name):
    wrong_shape = "values has|expected a (dense )?matrix|out must"
    for _, arguments in islice(SAMPLES[name](torch.float32, False), 3):
        for slot, item in enumerate(arguments):
            if isinstance(item, torch.Tensor) and item.is_floating_point() and len(item):
                assert_refused(name, replaced(arguments, slot, item[1:]), wrong_shape)
                assert_refused(name, replaced(arguments, slot, item.new_zeros(())), wrong_shape)
                if name not in ("_to_dense", "_coalesce"):
                    assert_refused(name, replaced(arguments, slot, item.half()), "same dtype")


@pytest.mark.parametrize("tail", [(), (0,), (3,)], ids=str)
@pytest.mark.parametrize("position", [-2, 4, 2**63 - 1, -(2**63)])
def test_a_position_out_of_bounds_is_refused(position, tail):
    values, positions = torch.ones(4, *tail), torch.tensor([0, position, 1])
    assert_refused("_gather", (values, positions), "out of bounds")
    assert_refused("_segment_sum", (values, positions, torch.tensor([0, 1, 3])), "out of bounds")


@pytest.mark.parametrize("offsets", [[], [1, 3], [0, 2], [0, 4], [0, 3, 2, 3]], ids=str)
def test_broken_offsets_are_refused(offsets):
    assert_refused(
        "_segment_sum",
        (torch.ones(3), torch.arange(3), torch.tensor(offsets).long()),
        "pointers must|at least one offset",
    )


def test_primitives_that_need_canonical_operands_refuse_others():
    good, bad = (pattern("int64", (9, 9), 40, order) for order in ("canonical", "shuffled"))
    good_matrix, bad_matrix = ((*p, torch.ones(entries(p))) for p in (good, bad))
    assert_refused("_locate", (*bad, *good), "must be canonical")
    for pair in ((*good_matrix, *bad_matrix), (*bad_matrix, *good_matrix)):
        assert_refused("_spgemm", pair, "must be canonical")
        assert_refused("_sparse_dot", (*good, *pair), "must be canonical")


@pytest.mark.parametrize("form", FORMS)
def test_a_destination_may_hold_the_values_or_indices_that_are_added_to_it(form):
    p = pattern(form, (200, 300), 50_000)
    out = numbers(p.indices.dtype, 200, 300)
    if form == "coordinates":
        values = out.view(-1)[5 : 5 + entries(p)]
    else:
        values = numbers(out.dtype, entries(p))
        p = p._replace(indices=out.view(-1)[-entries(p) :].copy_(p.indices))
    wanted = out + ops._to_dense(*p, values)
    ops._scatter_add(out, *p, values, 1.0)
    assert torch.equal(out, wanted)


def outer_product(size, dtype):
    """The operands of a full column times a full row."""
    steps, ones = torch.arange(size + 1, dtype=dtype), torch.ones(size)
    return (steps, steps[1:] * 0, [size, 1], ones, steps[[0, -1]], steps[:-1], [1, size], ones)


def test_a_result_too_large_for_memory_fails_promptly():
    nowhere, one = torch.zeros(2, 1, dtype=torch.int64), torch.ones(1)
    started = time.process_time()
    for name, arguments in (
        ("_to_dense", (None, nowhere, [2**24, 2**24], one)),
        ("_to_dense", (None, nowhere, [2**31, 2**31], torch.ones(1, 8))),
        ("_spmm", (None, nowhere, [2**50, 1], one, torch.ones(1, 2), False)),
        ("_transpose", (torch.tensor([0, 1]), nowhere[0], [1, 2**63 - 1])),
        ("_spgemm", outer_product(2**20, torch.int64)),
    ):
        with pytest.raises(RuntimeError, match="memory"):
            computed(name, arguments)
    assert time.process_time() - started < 20


def test_a_result_too_large_for_int32_says_so():
    with pytest.raises(RuntimeError, match="use int64 indices"):
        ops._spgemm(*outer_product(2**16, torch.int32))
