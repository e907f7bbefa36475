"""How often each primitive waits and launches. The shim counts, so this runs only on it."""

import ctypes
from itertools import islice

import pytest
import torch

from torchsparsefix._primitives import facts, reference

from ..kernels.samples import SAMPLES, computed, entries, pattern
from .devices import NEVER_WAITING, WAITING, library, patterns_among, with_facts

ops = torch.ops.sparsefix


def counted(counter, call, *arguments):
    count = getattr(library(), f"shim_{counter}")
    count.restype = ctypes.c_int64
    before = count()
    call(*arguments)
    return count() - before


def stated_waits(name, arguments, known):
    if name in NEVER_WAITING:
        return 0
    given = patterns_among(arguments).values()
    disordered = [p for p in given if reference._check(*p) != facts.CANONICAL]
    if name in ("_sort", "_coalesce"):
        return int(known == "nothing" or bool(disordered))
    if name == "_merge":
        return 1 + (known != "everything" and any(p[0] is not None for p in disordered))
    return {"_check": 1, "_spgemm": 2}[name]


@pytest.mark.parametrize("known", ["nothing", "flags", "everything"])
@pytest.mark.parametrize("name", SAMPLES)
def test_a_primitive_waits_as_often_as_the_manual_says(name, known):
    for label, arguments in islice(SAMPLES[name](torch.float32, False), 0, None, 5):
        waits = counted("synchronisations", computed, name, with_facts(name, arguments, known))
        assert waits == stated_waits(name, arguments, known), label


def test_a_check_can_be_told_not_to_wait():
    assert counted("synchronisations", ops._check, *pattern("int64", (9, 9), 20), False) == 0


def test_a_product_in_slabs_waits_once_more_and_once_for_each_slab():
    a, b = pattern("int64", (40, 60), 10**5), pattern("int64", (60, 60), 10**5)
    assert entries(a) * 60 == 144_000  # products; a slab holds 65,536 on the shim
    operands = (*a, torch.ones(entries(a)), *b, torch.ones(entries(b)))
    assert counted("synchronisations", ops._spgemm, *operands) == 2 + 3


@pytest.mark.parametrize("name", WAITING)
def test_a_wait_copies_to_pinned_memory(name):
    _, arguments = next(iter(SAMPLES[name](torch.float32, False)))
    assert counted("pageable_copies", computed, name, arguments) == 0


@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize(
    ("form", "known", "launches"),
    [
        ("int32", "checked", 1),
        ("int32", 0, 3),
        ("coordinates", "checked", 2),
        ("coordinates", facts.FLAGGED, 4),
    ],
)
def test_facts_save_a_product_launches(form, known, launches, width):
    p = pattern(form, (300, 300), 2000)
    known = ops._check(*p) if known == "checked" else known
    operands = (*p, torch.ones(entries(p)), torch.ones(300, width), False, known)
    assert counted("launches", ops._spmm, *operands) == launches


def test_the_probe_neither_launches_nor_waits():
    probe = library().sparsefix_cuda_probe
    assert counted("launches", probe, 0) == counted("synchronisations", probe, 0) == 0
