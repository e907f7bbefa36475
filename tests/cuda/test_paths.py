"""Inputs sized to reach each path of the CUDA kernels, against the reference.

Values are small whole numbers, so every sum is exact in any order and results must be equal.
"""

import pytest
import torch

from torchsparsefix._primitives import facts

from ..kernels.samples import assert_same, computed, expected
from ..support.settings import has_cpu_kernels

ops = torch.ops.sparsefix

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]
REAL_DTYPES = [dtype for dtype in DTYPES if not dtype.is_complex]

# Lengths on both sides of one and two pieces, with long rows that start on and off a piece's edge.
RAGGED = [0, 128, 129, 0, 0, 1, 127, 255, 256, 257, 3, 700, 0, 192, 384, 2, 0]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def numbers(dtype, *shape):
    if dtype == torch.bool:
        return torch.rand(shape) < 0.1
    if dtype.is_complex:
        return torch.complex(*torch.randint(-3, 4, (2, *shape)).double()).to(dtype)
    return torch.randint(-3, 4, shape).to(dtype)


def compressed(lengths, cols, index=torch.int64):
    pointers = torch.tensor([0, *lengths]).cumsum(0)
    indices = torch.cat([torch.randperm(cols)[:length].sort().values for length in lengths])
    return pointers.to(index), indices.to(index), [len(lengths), cols]


def as_coordinates(pointers, indices, shape):
    return None, torch.stack([torch.repeat_interleave(pointers.diff()), indices]).long(), shape


def scattered(shape, count):
    return None, torch.stack([torch.randint(size, (count,)) for size in shape]), shape


def moved(value, device):
    """A tensor on `device` with the same strides and offset."""
    if not isinstance(value, torch.Tensor):
        return value
    whole = value.as_strided([value.untyped_storage().nbytes() // value.element_size()], [1], 0)
    return whole.to(device).as_strided(value.shape, value.stride(), value.storage_offset())


def agree(device, name, *args, known=()):
    actual = computed(f"_{name}", (*(moved(arg, device) for arg in args), *known))
    assert_same(actual, expected(f"_{name}", args), name)


@pytest.mark.sampled(16)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 3, 16, 36])
def test_spmm_splits_long_rows(device, dtype, width):
    pattern = compressed(RAGGED + [1] * 400, 800, torch.int32)
    values = numbers(dtype, len(pattern[1]))
    agree(device, "spmm", *pattern, values, numbers(dtype, 800, width), False)


@pytest.mark.sampled(26)
@pytest.mark.parametrize("width", [1, 2, 4, 5, 8, 16, 17, 32, 33, 64, 128, 132, 260])
@pytest.mark.parametrize("length", [1, 8, 20, 40, 150])
def test_spmm_is_right_for_every_shape_of_lane_group(device, width, length):
    pattern = compressed([length, 0, 2 * length] * 4, 300)
    values = numbers(torch.float32, len(pattern[1]))
    agree(device, "spmm", *pattern, values, numbers(torch.float32, 300, width), False)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("width", [1, 2])
def test_spmm_joins_more_pieces_than_a_block_has_threads(device, transpose, width):
    # The mean row is short, so a piece has 128 entries.
    lengths = [5, 128 * 128, 300, 128 * 128 + 1, 40_000] + [0] * 8_000
    _, coords, shape = as_coordinates(*compressed(lengths[:5], 40_000))
    shape = [len(lengths), 40_000]
    if transpose:
        coords, shape = coords.flip(0), shape[::-1]
    values, dense = numbers(torch.float32, coords.shape[1]), numbers(torch.float32, 40_000, width)
    agree(device, "spmm", None, coords, shape, values, dense, transpose)


@pytest.mark.parametrize("width", [1, 40])
def test_spmm_takes_the_longest_row_from_the_check(device, width):
    for lengths in (RAGGED, [128, 0, 5]):
        pattern = as_coordinates(*compressed(lengths + [1] * 400, 800))
        found = ops._check(*(moved(part, device) for part in pattern))
        longest = 0 if has_cpu_kernels(device) else max(lengths) + 1  # no CPU kernel needs it
        assert found == facts.CANONICAL | longest << facts.LONGEST_SHIFT
        values, dense = (
            numbers(torch.float32, pattern[1].shape[1]),
            numbers(torch.float32, 800, width),
        )
        agree(device, "spmm", *pattern, values, dense, False, known=[found])


def test_spmm_addresses_dense_rows_past_32_bits(device):
    indices = torch.tensor([2**32 - 1, 5, 2**40], device=device)
    pattern = (torch.tensor([0, 1, 3], device=device), indices, [2, 2**40 + 1])
    dense = torch.arange(8.0, device=device)
    out = ops._spmm(*pattern, torch.ones(3, device=device), dense.expand(2**40 + 1, 8), False)
    assert torch.equal(out, torch.stack([dense, 2 * dense]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [20, 9000], ids=["every-row", "touched-rows"])
@pytest.mark.parametrize("flagged", [False, True])
def test_spmm_add_takes_every_row_or_only_those_it_touches(device, dtype, rows, flagged):
    _, coords, _ = as_coordinates(*compressed(RAGGED, 800))
    coords[0] *= rows // 20
    pattern = (None, coords if flagged else coords.flip(1), [rows, 800])
    operands = (*pattern, numbers(dtype, coords.shape[1]), numbers(dtype, 800, 4), False, 1.0)
    agree(device, "spmm_add", numbers(dtype, rows, 4), *operands, known=[facts.FLAGGED * flagged])


def test_spmm_add_reads_pointers_that_alias_its_destination_first(device):
    out = torch.arange(601, device=device)[:, None]
    pointers, zeros = out[:, 0], torch.zeros(600, dtype=torch.int64, device=device)
    ops._spmm_add(out[:600], pointers, zeros, [600, 1], zeros + 1, zeros[:1, None] + 1, False, 1.0)
    assert pointers.tolist() == [*range(1, 601), 600]


VIEWS = {
    "offset": lambda wide: wide.flatten()[1:].as_strided((len(wide), 16), (16, 1)),
    "aligned-stride": lambda wide: wide[:, 16:32],
    "odd-stride": lambda wide: wide[:, :33].contiguous()[:, :16],
    "expanded-rows": lambda wide: wide[:1, :16].expand(len(wide), 16),
    "expanded-strided-row": lambda wide: wide[:1, :32:2].expand(len(wide), 16),
    "expanded-columns": lambda wide: wide[:, :1].expand(len(wide), 16),
    "transposed": lambda wide: wide[:, :16].t().contiguous().t(),
    "column": lambda wide: wide[:, 3:4],
}


@pytest.mark.sampled(16)
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("rows", [30, 200], ids=["most-rows-read", "few-rows-read"])
def test_dense_rows_are_read_in_packs_only_where_aligned(device, dtype, view, rows):
    pattern = compressed([4, 0, 9, 30], rows)
    values, dense = numbers(dtype, 43), VIEWS[view](numbers(dtype, rows, 48))
    agree(device, "spmm", *pattern, values, dense, False)
    agree(device, "spmm_extreme", *pattern, values, dense, False, True)
    agree(device, "sddmm", *pattern, numbers(dtype, 4, dense.shape[1]), dense)
    agree(device, "gather", dense, torch.tensor([3, -1, 29]))
    agree(device, "segment_sum", dense, pattern[1], pattern[0])


@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 8])
def test_the_first_extreme_wins_across_slices_and_pieces(device, dtype, width):
    pattern = compressed(RAGGED + [1] * 400, 800)
    values, dense = numbers(dtype, len(pattern[1])), numbers(dtype, 800, width)
    if dtype.is_floating_point:
        dense[[300, 500, 790], 0] = torch.nan
    for minimum, positions in [(False, True), (True, True), (True, False)]:
        agree(device, "spmm_extreme", *pattern, values, dense, minimum, positions)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tail", [(), (2, 4)])
def test_long_runs_of_repeats_are_split(device, dtype, tail):
    _, coords, shape = scattered([900], 1500)
    coords[0, ::3] = 7
    agree(device, "to_dense", None, coords, shape, numbers(dtype, 1500, *tail))


def test_long_sums_do_not_drift(device):
    count = 100_000
    pattern = (torch.tensor([0, count], device=device), torch.arange(count, device=device))
    tenths, exact = torch.full((count,), 0.1, device=device), count * torch.tensor(0.1).item()
    ones = torch.ones(1, count, device=device)
    one = (None, torch.zeros(2, 1, dtype=torch.int64, device=device), [1, 1])
    for total in (
        ops._spmm(*pattern, [1, count], tenths, ones.t(), False),
        ops._segment_sum(tenths, pattern[1], pattern[0]),
        ops._sddmm(*one, tenths[None], ones),
    ):
        assert total.item() == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("width", [0, 1, 2, 7, 16, 40, 129, 256, 1100])
def test_sddmm_is_right_for_every_size_of_lane_group(device, width):
    pattern = compressed([5, 0, 20, 12], 20)
    x, y = numbers(torch.float32, 4, width), numbers(torch.float32, 20, width)
    agree(device, "sddmm", *pattern, x, y)


@pytest.mark.parametrize("length", [3, 9, 40, 200])
def test_sparse_dot_is_right_for_every_size_of_lane_group(device, length):
    a, b = compressed([length, 0, 2, length], 256), compressed([1, length, 256], 256)
    operands = [(*pattern, numbers(torch.float64, len(pattern[1]))) for pattern in (a, b)]
    agree(device, "sparse_dot", *compressed([3, 2, 3, 3], 3), *operands[0], *operands[1])


@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_spgemm_takes_many_products_in_slabs(device, index):
    a = compressed([0, 0, *[60, 0, 150, 7] * 8, 0], 150, index)
    b = compressed([0, 200, 90] * 50, 200, index)
    operands = [(*pattern, numbers(torch.float32, len(pattern[1]))) for pattern in (a, b)]
    agree(device, "spgemm", *operands[0], *operands[1])


@pytest.mark.parametrize(
    "shape",
    [
        [2**31 - 1],
        [2**31],
        [2**16, 2**16],
        [3, 2**31, 2**30],
        [2, 3, 1, 5, 2**57],
        [2, *[1] * 40, 7],
    ],
)
def test_keys_change_width_with_the_shape(device, shape):
    a, b = scattered(shape, 200), scattered(shape, 50)
    a[1][:, 0] = torch.tensor(shape) - 1
    b[1][:, :20] = a[1][:, :20]
    agree(device, "sort", *a)
    for intersect in (False, True):
        operands = [(*pattern, numbers(torch.int32, pattern[1].shape[1])) for pattern in (a, b)]
        agree(device, "merge", *operands[0], *operands[1], intersect)
        agree(device, "merge", *operands[1], *operands[0], intersect)


@pytest.mark.parametrize("intersect", [False, True])
def test_merge_searches_past_the_last_key(device, intersect):
    a, b = (None, torch.tensor([[2, 9]]), [10]), (None, torch.tensor([[0, 2, 3]]), [10])
    agree(device, "merge", *a, torch.ones(2), *b, torch.ones(3), intersect)


@pytest.mark.parametrize("intersect", [False, True])
@pytest.mark.parametrize("wrong", [(0,), (1,), (0, 1)], ids=str)
def test_merge_sorts_after_all_what_was_falsely_flagged(device, intersect, wrong):
    operands = []
    for side, count in enumerate((50, 300)):
        keys = torch.randperm(400)[:count].sort().values
        keys[-1] = keys[0] if side in wrong else keys[-1]
        operands += [None, keys[None], [400], numbers(torch.int32, count)]
    agree(device, "merge", *operands, intersect, known=[facts.FLAGGED] * 2)


@pytest.mark.parametrize("entry", [1, 31, 32, 255, 256, 2047, 2048, 4999])
def test_check_hears_from_every_thread(device, entry):
    pointers, indices, shape = compressed([5000], 5000)
    agree(device, "check", pointers, indices, shape)
    indices[entry] -= 1
    agree(device, "check", pointers, indices, shape)
    agree(device, "check", *as_coordinates(pointers, indices, shape))
    indices[entry] = 5000
    with pytest.raises(RuntimeError, match="out of bounds"):
        ops._check(pointers.to(device), indices.to(device), shape)


def test_a_grid_strides_over_more_items_than_it_has_threads(device):
    pattern = scattered([20_000, 50], 40_000)
    values = numbers(torch.float32, 40_000)
    agree(device, "sort", *pattern)
    agree(device, "spmm", *pattern, values, numbers(torch.float32, 50, 2), False)
    agree(device, "sddmm", *pattern, numbers(torch.int8, 20_000, 1), numbers(torch.int8, 50, 1))


def test_scatter_add_reads_values_that_alias_its_destination_first(device):
    out = torch.arange(600.0, device=device)
    ops._scatter_add(out, None, torch.arange(1, 600, device=device)[None], [600], out[:-1], 1.0)
    assert out.tolist() == [0, *range(1, 1198, 2)]
