"""Seeded arguments for every primitive, on the CPU.

``SAMPLES[name](dtype, large)`` yields ``(label, arguments)``. Values are small integers, so every
sum is exact in any order and a backend must equal the reference exactly. The `large` samples have
enough entries to be split between threads, and rows long enough to be summed in blocks.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from torchsparsefix._primitives import facts, reference

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
COMPLEX = (torch.complex64, torch.complex128)
DTYPES = (torch.bool, *INTEGERS, *FLOATS, *COMPLEX)

COMPRESSED = ("int32", "int64")
FORMS = (*COMPRESSED, "coordinates")
ORDERS = ("canonical", "repeats", "shuffled", "columns")

# Either side of each vector size, and of each number of vectors that a tile holds.
WIDTHS = (0, 1, 2, 3, 4, 7, 8, 13, 16, 24, 32, 33, 64, 65, 90, 100, 128, 129, 200, 256, 400, 530)

Samples = Iterator[tuple[str, tuple]]


class Pattern(NamedTuple):
    pointers: Tensor | None
    indices: Tensor
    shape: list

    def like(self, pointers, indices):
        return Pattern(None if self.pointers is None else pointers, indices, self.shape)


def seeded(*key) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))


def numbers(dtype: torch.dtype, *shape: int, seed=0) -> Tensor:
    generator = seeded(shape, seed)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.4
    if dtype.is_complex:
        parts = torch.randint(-3, 4, (*shape, 2), generator=generator)
        return torch.view_as_complex(parts.to(dtype.to_real()))
    bound = 4 if dtype.is_floating_point else 100
    return torch.randint(1 - bound, bound, shape, generator=generator).to(dtype)


def from_coordinates(form: str, coords: Tensor, shape) -> Pattern:
    """The entries in the given order, which a compressed form keeps within each row."""
    if form == "coordinates":
        return Pattern(None, coords.contiguous(), list(shape))
    rows, order = coords[0].sort(stable=True)
    pointers = torch.searchsorted(rows, torch.arange(shape[0] + 1))
    dtype = getattr(torch, form)
    return Pattern(pointers.to(dtype), coords[1][order].to(dtype), list(shape))


def pattern(form: str, shape, count: int, order="canonical", *, skew=1, seed=0) -> Pattern:
    """About `count` entries. A `skew` above 1 crowds them into the first rows and columns.

    The order is "canonical", "repeats" (sorted), "shuffled" (with repeats) or "columns" (canonical
    for the reversed dimensions).
    """
    generator = seeded(tuple(shape), count, seed)
    count = count if math.prod(shape) else 0
    coords = torch.zeros(len(shape), count, dtype=torch.int64)
    for dim, size in enumerate(shape):
        draws = torch.rand(count, generator=generator, dtype=torch.float64) ** skew
        coords[dim] = (draws * size).long().clamp_max(size - 1)
    if order in ("repeats", "shuffled"):
        coords[:, count - count // 4 :] = coords[:, : count // 4]
    if order != "shuffled":
        keys = torch.zeros(count, dtype=torch.int64)
        for dim in range(len(shape))[:: -1 if order == "columns" else 1]:
            keys = keys * shape[dim] + coords[dim]
        keys, sources = keys.sort()
        if order != "repeats":
            sources = sources[keys.diff(prepend=keys.new_full((1,), -1)) > 0]
        coords = coords[:, sources]
    return from_coordinates(form, coords, shape)


def entries(p: Pattern) -> int:
    return p.indices.shape[-1]


def matrices(large: bool, forms=FORMS, orders=ORDERS) -> Iterator[tuple[str, Pattern]]:
    if large:
        sizes = [((700, 900), 40_000, 3), ((30_000, 20_000), 36_000, 1), ((2, 90_000), 36_000, 1)]
    else:
        sizes = [((9, 13), 40, 1), ((3, 400), 700, 2), ((60, 5), 20, 1)]
    for form in forms:
        for (shape, count, skew), order in product(sizes, orders):
            yield f"{form} {order} {shape}", pattern(form, shape, count, order, skew=skew)
        for shape, count in () if large else (((4, 5), 0), ((0, 3), 0), ((3, 0), 0), ((1, 1), 1)):
            yield f"{form} {shape} of {count}", pattern(form, shape, count)


def patterns(large: bool, orders=ORDERS, *, huge=True) -> Iterator[tuple[str, Pattern]]:
    """Matrices, and coordinates of other ranks. A `huge` shape has no dense form that fits."""
    yield from matrices(large, orders=orders)
    count = 36_000 if large else 50
    shapes = [(), (count,), (30, 1, 50, 11), (3, 0, 2)]
    shapes += [(2**31, 2**32 - 1), (2**63 - 1,), (5,) * 27, (2**20, 2**21)] if huge else []
    for shape, order in product(shapes, [order for order in orders if order != "columns"]):
        yield f"coordinates {order} {shape}", pattern("coordinates", shape, count, order)
    for order in orders if huge else ():
        yield f"int64 {order} wide", pattern("int64", (3, 2**61), count, order)
        yield f"int32 {order} wide", pattern("int32", (3, 2**31), count, order)


def form_of(p: Pattern) -> str:
    return "coordinates" if p.pointers is None else str(p.indices.dtype).removeprefix("torch.")


def partner(p: Pattern, order: str, share=0.5) -> Pattern:
    """A pattern like `p` that holds a share of its entries, and as many others."""
    coords = reference._coordinates(*p)
    kept = coords[:, torch.rand(entries(p), generator=seeded(entries(p))) < share]
    others = pattern("coordinates", p.shape, kept.shape[1], "shuffled", seed=1).indices
    mixed = from_coordinates(form_of(p), torch.cat([others, kept], 1), p.shape)
    return mixed.like(*reference._sort(*mixed)[:2]) if order == "canonical" else mixed


def _alone(dtype, large) -> Samples:
    return ((label, tuple(p)) for label, p in patterns(large))


def _transpose(dtype, large) -> Samples:
    return ((label, tuple(p)) for label, p in matrices(large, COMPRESSED))


def _locate(dtype, large) -> Samples:
    for label, p in patterns(large, ["canonical"]):
        for order, share in (("canonical", 0.5), ("shuffled", 0.5), ("shuffled", 0.01)):
            yield f"{label}, {order} {share}", (*p, *partner(p, order, share))


def _gather(dtype, large) -> Samples:
    sizes = [(40_000, 50_000)] if large else [(9, 20), (0, 3), (4, 0)]
    for (count, wanted), tail in product(sizes, [(), (3,), (2, 0), (2, 3)]):
        positions = torch.randint(-1, count, (wanted,), generator=seeded(count))
        yield f"{count} {wanted} {tail}", (numbers(dtype, count, *tail), positions)


def _segment_sum(dtype, large) -> Samples:
    sizes = [(30_000, 40_000, 1), (900, 40_000, 4)] if large else [(9, 20, 1), (0, 0, 1), (4, 0, 1)]
    tails = [(), (5,)] if large else [(), (3,), (2, 0), (2, 32), (300,)]
    for (runs, count, skew), tail in product(sizes, tails):
        offsets, order, _ = pattern("int64", (runs, count), count, "shuffled", skew=skew)
        yield f"{runs} {count} {tail}", (numbers(dtype, count, *tail), order, offsets)


def _merge(dtype, large) -> Samples:
    variants = [("canonical", 0.5, ()), ("shuffled", 0.5, ()), ("canonical", 0.01, (2,))]
    for number, (label, a) in enumerate(patterns(large, ["canonical", "shuffled"])):
        for order, share, tail in variants if "canonical" in label else [variants[number % 3]]:
            b = partner(a, order, share)
            left = (*a, numbers(dtype, entries(a), *tail))
            right = (*b, numbers(dtype, entries(b), *tail, seed=1))
            operands = (*left, *right) if number % 4 < 2 else (*right, *left)
            for intersect in (False, True):
                yield f"{label}, {order} {share} {tail} {intersect}", (*operands, intersect)


def _to_dense(dtype, large) -> Samples:
    for label, p in patterns(large, ["canonical", "shuffled"], huge=False):
        for tail in [(), (3,)] if large else [(), (2, 3), (0,)]:
            if math.prod(p.shape) <= 10**6:
                yield f"{label} {tail}", (*p, numbers(dtype, entries(p), *tail))
    rows = pattern("coordinates", (9000 if large else 90,), 5000 if large else 40, "shuffled")
    for width in (24,) if large else (64, 300):
        yield f"an embedding gradient of {width}", (*rows, numbers(dtype, entries(rows), width))
    if large:
        p = pattern("int32", (90, 70), 5000, "shuffled")
        yield "blocks with repeats", (*p, numbers(dtype, entries(p), 3, 3))


def _coalesce(dtype, large) -> Samples:
    for number, (label, p) in enumerate(patterns(large)):
        yield label, (*p, numbers(dtype, entries(p), *[(), (3,), (), (2, 0), ()][number % 5]))


def _scatter_add(dtype, large) -> Samples:
    for number, (label, (*p, values)) in enumerate(_to_dense(dtype, large)):
        alpha = -2.0 if dtype.is_floating_point and number % 2 else 1.0
        yield label, (numbers(dtype, *p[2], *values.shape[1:], seed=1), *p, values, alpha)


def _by_width(large, forms=FORMS) -> Iterator[tuple[str, Pattern, int]]:
    """Every kind of matrix at some width, and one of each index dtype at every width."""
    for number, (label, p) in enumerate(matrices(large, forms)):
        yield label, p, (1, 5, 19)[number % 5 % 3]
    for form, width in () if large else product(COMPRESSED, WIDTHS):
        yield f"{form} width {width}", pattern(form, (12, 200), 600, skew=4), width
    if large:
        yield "dense rows beyond the cache", pattern("int32", (500, 20_000), 9000, skew=2), 70


def _spmm(dtype, large) -> Samples:
    for (label, p, width), transpose in product(_by_width(large), (False, True)):
        dense = numbers(dtype, p.shape[not transpose], width)
        yield f"{label} {transpose}", (*p, numbers(dtype, entries(p)), dense, transpose)


def _spmm_add(dtype, large) -> Samples:
    for number, (label, (*p, values, dense, transpose)) in enumerate(_spmm(dtype, large)):
        out = numbers(dtype, p[2][transpose], dense.shape[1], seed=2)
        alpha = -2.0 if dtype.is_floating_point and number % 3 else 1.0
        yield label, (out, *p, values, dense, transpose, alpha)


def _spmm_extreme(dtype, large) -> Samples:
    for number, (label, p, width) in enumerate(_by_width(large, COMPRESSED)):
        values, dense = numbers(dtype, entries(p)), numbers(dtype, p.shape[1], width)
        for positions in (False, True):
            yield f"{label} {positions}", (*p, values, dense, number % 2 == 0, positions)


def _sddmm(dtype, large) -> Samples:
    long = [("long dot products", pattern("int64", (4, 5), 9), 2500)]
    for label, p, width in [*_by_width(large), *long]:
        x, y = numbers(dtype, p.shape[0], width), numbers(dtype, p.shape[1], width, seed=1)
        yield label, (*p, x, y)


def _spgemm(dtype, large) -> Samples:
    if large:
        sizes = [
            (900, 800, 700, 9000, 3),
            (9000, 8000, 30_000, 20_000, 2),
            (40, 50, 2**31, 2000, 1),
        ]
    else:
        sizes = [(7, 9, 8, 25, 1), (3, 20, 600, 500, 1), (5, 4, 2**31, 12, 1), (4, 5, 6, 0, 1)]
        sizes += [(0, 3, 4, 5, 1), (3, 0, 4, 5, 1), (3, 4, 0, 5, 1)]
    for form, (rows, inner, cols, count, skew) in product(COMPRESSED, sizes):
        a = pattern(form, (rows, inner), count, skew=skew)
        b = pattern(form, (inner, cols), count, skew=skew, seed=1)
        operands = (*a, numbers(dtype, entries(a)), *b, numbers(dtype, entries(b), seed=1))
        yield f"{form} {rows} {inner} {cols}", operands


def _sparse_dot(dtype, large) -> Samples:
    count = 4000 if large else 60
    sizes = [(count // 10, count // 8, count // 2), (3, count, count), (3, 4, 0), (0, 3, 4)]
    for form, (rows, cols, inner) in product(COMPRESSED, sizes):
        p = pattern(form, (rows, cols), count // 2, "shuffled")
        a = pattern(form, (rows, inner), count, skew=2)
        b = pattern(form, (cols, inner), count, skew=2, seed=1)
        operands = (*a, numbers(dtype, entries(a)), *b, numbers(dtype, entries(b), seed=1))
        yield f"{form} {rows} {cols} {inner}", (*p, *operands)


SAMPLES: dict[str, Callable[[torch.dtype, bool], Samples]] = {
    "_check": _alone,
    "_copy": _alone,
    "_sort": _alone,
    "_coalesce": _coalesce,
    "_transpose": _transpose,
    "_locate": _locate,
    "_gather": _gather,
    "_segment_sum": _segment_sum,
    "_merge": _merge,
    "_to_dense": _to_dense,
    "_scatter_add": _scatter_add,
    "_spmm": _spmm,
    "_spmm_add": _spmm_add,
    "_spmm_extreme": _spmm_extreme,
    "_sddmm": _sddmm,
    "_spgemm": _spgemm,
    "_sparse_dot": _sparse_dot,
}


def dtypes_of(name: str) -> tuple[torch.dtype, ...]:
    if name in ("_check", "_copy", "_sort", "_transpose", "_locate"):
        return (torch.float32,)  # they take no values
    return tuple(d for d in DTYPES if name != "_spmm_extreme" or not d.is_complex)


def pattern_slots(arguments: tuple) -> list[int]:
    """Where each pattern's pointers are among the arguments."""
    return [slot - 2 for slot, item in enumerate(arguments) if isinstance(item, list)]


def inexact(tensor: Tensor) -> Tensor:
    """Other numbers, whose sums depend on their order."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    return torch.randn(tensor.shape, generator=seeded(tensor.shape), dtype=tensor.dtype)


def mapped(function: Callable[[Tensor], Tensor], arguments: tuple) -> tuple:
    return tuple(function(item) if isinstance(item, Tensor) else item for item in arguments)


def results(name: str, kernel: Callable, arguments: tuple) -> tuple[Tensor, ...]:
    """What a kernel returns, or what it makes of a copy of its destination."""
    if name in ("_scatter_add", "_spmm_add"):
        out = arguments[0].clone(memory_format=torch.contiguous_format)
        kernel(out, *arguments[1:])
        return (out,)
    returned = kernel(*arguments)
    returned = returned if isinstance(returned, (tuple, list)) else (returned,)
    # Whether a backend measures the longest row is its own affair, and a GPU's copy does not wait
    # to learn the order.
    shared = facts.VALID if name == "_copy" else facts.BITS
    return tuple(x if isinstance(x, Tensor) else torch.tensor(x & shared) for x in returned)


def expected(name: str, arguments: tuple) -> tuple[Tensor, ...]:
    return results(name, getattr(reference, name), arguments)


def computed(name: str, arguments: tuple) -> tuple[Tensor, ...]:
    return results(name, getattr(torch.ops.sparsefix, name), arguments)


def assert_same_bits(actual: tuple[Tensor, ...], wanted: tuple[Tensor, ...], label: str) -> None:
    for got, want in zip(actual, wanted, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), label
        bits = (x.new_empty(x.numel()).copy_(x.flatten()).view(torch.uint8) for x in (got, want))
        assert torch.equal(*bits), label


def assert_same(actual: tuple[Tensor, ...], wanted: tuple[Tensor, ...], label: str) -> None:
    for number, (got, want) in enumerate(zip(actual, wanted, strict=True)):
        if got.dtype != want.dtype or not torch.equal(got.cpu(), want.cpu()):
            torch.testing.assert_close(
                got.cpu(),
                want.cpu(),
                rtol=0,
                atol=0,
                equal_nan=True,
                msg=lambda text, number=number: f"{label}, result {number}: {text}",
            )
