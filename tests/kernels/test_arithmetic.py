"""Sums are accurate, round once, keep special values, and repeat bit for bit."""

import pytest
import torch

from torchsparsefix._primitives import backends

from ..support.settings import has_cpu_kernels, instruction_sets, threads
from .samples import (
    FLOATS,
    FORMS,
    SAMPLES,
    WIDTHS,
    assert_same,
    assert_same_bits,
    computed,
    entries,
    expected,
    from_coordinates,
    inexact,
    mapped,
    numbers,
    pattern,
    seeded,
)

ops = torch.ops.sparsefix


@pytest.fixture(params=instruction_sets())
def run(request, device):
    """Calls a primitive on the device, under each instruction set, and returns CPU tensors."""
    if request.param not in instruction_sets(device):
        pytest.skip("instruction sets are the CPU's")

    def call(name, *arguments):
        with backends.using(request.param):
            returned = computed(name, mapped(lambda tensor: tensor.to(device), arguments))
        return mapped(torch.Tensor.cpu, returned)

    return call


@pytest.mark.parametrize("spread", [1, 2**20], ids=["as given", "renumbered"])
def test_a_sparse_product_orders_rows_of_every_length_and_span(run, spread):
    """Each row of the result joins two rows of the right factor, or copies one."""
    cols, generator = 600_000, torch.Generator().manual_seed(0)
    kinds = [(1, cols), (9, cols), (30, 5000), (30, cols), (60, cols), (400, cols), (40_000, cols)]
    right = [
        torch.randperm(span, generator=generator)[:length].sort().values + (cols - span)
        for length, span in kinds
        for _ in range(4)
    ]
    left = [[k, k + 1] for k in range(0, len(right), 2)] + [[k] for k in range(0, len(right), 4)]

    def stacked(rows):
        pointers = torch.tensor([0, *map(len, rows)]).cumsum(0)
        return pointers, torch.cat([torch.as_tensor(row) for row in rows])

    a, (pointers, columns) = stacked(left), stacked(right)
    operands = *a, [len(left), len(right)], torch.full(a[1].shape, 2.0)
    operands += pointers, columns * spread, [len(right), cols * spread], (columns % 7).float()
    joined = [torch.cat([right[k] for k in row]).unique(return_counts=True) for row in left]
    wanted = stacked([row for row, _ in joined])
    values = 2.0 * (wanted[1] % 7) * torch.cat([counts for _, counts in joined])
    assert_same(run("_spgemm", *operands), (values, wanted[0], wanted[1] * spread), "product")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("cols", [50, 20_000], ids=["in cache", "prefetched"])
def test_sampled_products_of_whole_vectors(run, dtype, cols):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(30, (203,), generator=generator)
    indices = torch.stack([rows, torch.randint(cols, (203,), generator=generator)])
    for width in (2, 4, 8, 16, 32, 64, 128):
        x, y = (torch.randint(-3, 4, (n, width), generator=generator) for n in (30, cols))
        found = run("_sddmm", None, indices, [30, cols], x.to(dtype), y.to(dtype))
        assert_same(found, ((x[indices[0]] * y[indices[1]]).sum(1).to(dtype),), f"width {width}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_long_sums_do_not_drift(dtype, run):
    count = 200_000
    tenths, ones = torch.full((count,), 0.1, dtype=dtype), torch.ones(count, 17, dtype=dtype)
    row = (torch.tensor([0, count]), torch.arange(count), [1, count])
    column = (torch.arange(count + 1), torch.zeros(count, dtype=torch.int64), [count, 1])
    repeats = (None, torch.zeros(1, count, dtype=torch.int64), [1])
    one = (torch.tensor([0, 1]), torch.tensor([0]), [1, 1])
    sums = {
        "segments": run("_segment_sum", tenths, row[1], row[0]),
        "segments of rows": run("_segment_sum", tenths[:, None].expand(-1, 3), row[1], row[0]),
        "dense form": run("_to_dense", *repeats, tenths),
        "coalesced": run("_coalesce", *repeats, tenths),
        "added rows": run("_scatter_add", ones[:1] * 0, *repeats, tenths[:, None] * ones, 1.0),
        "added product": run("_spmm_add", ones[:1] * 0, *row, tenths, ones, False, 1.0),
        "vector product": run("_spmm", *row, tenths, ones[:, :1], False),
        "product": run("_spmm", *row, tenths, ones, False),
        "transposed product": run("_spmm", *column, tenths, ones, True),
        "sampled product": run("_sddmm", *one, tenths[None], ones[:, 0][None]),
        "sparse product": run("_spgemm", *row, tenths, *column, ones[:, 0]),
        "sparse dot": run("_sparse_dot", *one, *row, tenths, *row, ones[:, 0]),
    }
    exact = torch.tensor(tenths[0].item() * count, dtype=torch.complex128).real.to(dtype)
    for label, (total, *_) in sums.items():
        assert ((total - exact).abs() <= 2e-6 * exact.abs()).all(), label


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("transpose", [False, True])
def test_repeats_are_summed_in_their_own_dtype_before_a_product(form, transpose, run, device):
    p = from_coordinates(form, torch.zeros(2, 2, dtype=torch.int64), (1, 1))
    values = torch.tensor([256, 1], dtype=torch.bfloat16)  # 257 rounds to 256
    (out,) = run("_spmm", *p, values, torch.full((1, 1), 3, dtype=torch.bfloat16), transpose)
    assert out.item() == (768 if has_cpu_kernels(device) else 772)  # 771 rounds to 772


@pytest.mark.parametrize("width", [1, 3, 200])
@pytest.mark.parametrize(("dtype", "big"), [(torch.bfloat16, 256), (torch.float16, 2048)], ids=str)
def test_an_added_product_is_rounded_once_and_repeats_before_it(dtype, big, width, run, device):
    values, ones = torch.tensor([big, 1], dtype=dtype), torch.ones(2, width, dtype=dtype)
    apart, repeated = ((None, torch.tensor([[0, 0], [0, last]]), [1, 2]) for last in (1, 0))
    # big + 1 rounds to big, and big + 2 is exact.
    assert (run("_spmm_add", ones[:1], *apart, values, ones, False, 1.0)[0] == big + 2).all()
    total = big if has_cpu_kernels(device) else big + 2
    assert (run("_spmm_add", ones[:1], *repeated, values, ones, False, 1.0)[0] == total).all()


@pytest.mark.parametrize("width", [1, 3, 300])
def test_repeats_are_summed_wide_and_rounded_before_they_are_added(width, run):
    values = torch.tensor([256, 256, 1, 1, 1], dtype=torch.bfloat16)[:, None].repeat(1, width)
    rows = (None, torch.tensor([[1, 0, 1, 0, 1]]), [2])
    (out,) = run("_scatter_add", values.new_full((2, width), -256), *rows, values, 1.0)
    assert out.tolist() == [[0] * width, [2] * width]


def test_large_integers_never_pass_through_floats(run):
    values, dense = torch.tensor([2**62 + 1, 2**62 + 2]), torch.tensor([[1], [3]])
    (out,) = run("_spmm", torch.tensor([0, 2]), torch.tensor([0, 1]), [1, 2], values, dense, False)
    assert out.item() == 7  # 2^64 + 7


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1, 2, 4, 8, 16, 64])
def test_every_half_precision_number_is_scaled_and_rounded_as_dense_does(dtype, width, run):
    dense = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, width)
    rows = dense.shape[0]
    diagonal = (torch.arange(rows + 1), torch.arange(rows), [rows, rows])
    values = torch.full((rows,), 1.5, dtype=dtype)
    assert_same(run("_spmm", *diagonal, values, dense, False), (dense * 1.5,), "scaled")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_infinity_and_nan_stay_in_their_own_columns(dtype, run):
    p = pattern("int64", (6, 9), 20)
    values = numbers(dtype, entries(p))
    for width in WIDTHS[1:]:
        dense, x = numbers(dtype, 9, width), numbers(dtype, 6, width).abs() + 1
        dense[1, width // 2], dense[4, -1], dense[7, 0] = torch.inf, -torch.inf, torch.nan
        for name, arguments in (
            ("_spmm", (*p, values, dense, False)),
            ("_spmm_extreme", (*p, values, dense, False, False)),
            ("_spmm_extreme", (*p, values, dense, True, False)),
            ("_spmm_extreme", (*p, values, dense, True, True)),
            ("_sddmm", (*p, x, dense)),
        ):
            assert_same(run(name, *arguments), expected(name, arguments), f"{name} {width}")


SUMMING = [
    name for name in SAMPLES if name not in ("_check", "_copy", "_sort", "_transpose", "_locate")
]


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", SUMMING)
def test_inexact_results_repeat_bit_for_bit_at_any_thread_count(name):
    for label, arguments in SAMPLES[name](torch.float32, True):
        arguments = mapped(inexact, arguments)
        alone = computed(name, arguments)
        with threads(5):
            together = computed(name, arguments)
        assert_same_bits(together, alone, label)


@pytest.mark.parametrize("width", [1, 7, 64])
def test_a_product_has_the_same_bits_however_the_matrix_is_stored(width):
    rows = pattern("coordinates", (700, 900), 40_000, skew=3).indices
    values, dense = inexact(torch.empty(rows.shape[1])), inexact(torch.empty(900, width))
    wanted = ops._spmm(None, rows, [700, 900], values, dense, False)
    terms = (values * dense[rows[1], 0]).double()  # a transposed vector product sums in double
    scattered = terms.new_zeros(700).index_add_(0, rows[0], terms).float()[:, None]
    shuffle = torch.randperm(rows.shape[1], generator=seeded())
    for form in FORMS:
        for order in (torch.arange(rows.shape[1]), shuffle, rows[1].argsort(stable=True)):
            for transpose in (False, True):
                coords = rows[:, order].flip(0) if transpose else rows[:, order]
                p = from_coordinates(form, coords, (900, 700) if transpose else (700, 900))
                stored = order if form == "coordinates" else order[coords[0].argsort(stable=True)]
                actual = ops._spmm(*p, values[stored], dense, transpose)
                is_scattered = transpose and width == 1 and form != "coordinates"
                assert torch.equal(actual, scattered if is_scattered else wanted), (form, transpose)
