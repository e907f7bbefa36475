"""The contract's rules that small whole numbers on small shapes do not reach."""

import io
import os
import time

import pytest
import torch

import torchsparsefix
from torchsparsefix import ops

from ..support.samples import FORMS, PLAIN_FORMS, arrays, assert_equal, seeded, sparse_sample

NAN, INF = float("nan"), float("inf")


def coo(indices, values, shape, **options):
    return torch.sparse_coo_tensor(indices, values, shape, **options)


def stored_as(dense, form):
    return dense.to_sparse(layout=form.layout, blocksize=form.block or None)


@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
def test_unstored_entry_annihilates_nan_and_infinity(form, device):
    dense = torch.zeros(4, 6, device=device)
    dense[:2] = 1
    a = stored_as(dense, form)
    poison = torch.where(dense == 1, 2.0, NAN)
    for other in (poison, poison.to_sparse(), poison.to_sparse_bsr((4, 1))):
        assert_equal(a * other, 2 * dense)
        assert_equal(other * a, 2 * dense)
    assert_equal(a.t() @ poison.nan_to_num(INF), torch.full((6, 6), 4.0))
    assert_equal(ops.spmm(poison.t(), a), torch.full((6, 6), 4.0))


def test_block_that_a_result_fills_out_holds_zeros_beside_nan(device):
    blocks = torch.full((2, 2), NAN, device=device).to_sparse_bsr((2, 2))
    product = blocks * torch.eye(2, device=device).to_sparse()
    assert_equal(product, torch.tensor([[NAN, 0], [0, NAN]]))


def test_beta_zero_ignores_nan(device):
    a, nan = torch.eye(2, device=device), torch.full((2, 2), NAN, device=device)
    for addmm in (torch.addmm, torch.sparse.addmm):
        assert_equal(addmm(nan, a.to_sparse(), a, beta=0, alpha=2), 2 * a)
        assert_equal(addmm(nan.to_sparse_csr(), a.to_sparse(), a.to_sparse(), beta=0), a)
    assert_equal(torch.addmv(nan[0], a.to_sparse_csr(), a[0], beta=0), a[0])


def test_computed_zeros_stay_stored(device):
    a = torch.tensor([[1.0, -1.0]], device=device).to_sparse_csr()
    ones = torch.ones(2, 1, device=device).to_sparse_csr()
    assert [x.values().tolist() for x in (a - a, a * 0, a @ ones)] == [[0, 0], [0, 0], [0]]


def test_duplicates_are_summed_before_promotion(device):
    mask = coo([[0, 0]], [True, True], (3,), device=device)
    small = coo([[0, 0]], [100, 100], (3,), dtype=torch.int8, device=device)
    other = coo([[0, 1]], [1.0, 1.0], (3,), device=device)
    assert (mask * 5.0).to_dense()[0] == 5
    assert (mask + other).to_dense()[0] == 2
    assert (small + other).to_dense()[0] == -55
    assert torch.zeros(3, device=device).add_(small)[0] == -56


def test_scaling_keeps_the_indices_and_their_order(device):
    a = coo([[2, 0, 2]], [1.0, 2.0, 3.0], (3,), device=device)
    for product in (a * 2, torch.full((3,), 2.0, device=device) * a):
        assert (product._indices().tolist(), product._values().tolist()) == ([[2, 0, 2]], [2, 4, 6])
    assert torch.arange(3.0, device=device).sparse_mask(a)._values().tolist() == [2, 0, 2]


@pytest.mark.parametrize(
    ("left", "right", "size", "dtype", "want"),
    [
        ([3, 1], [1, 0], 9, torch.float32, [3, 1, 1, 0]),
        ([3, 1], [1, 0] * 4, 10, torch.int8, [3, 1, *[1, 0] * 4]),
        ([3, 1], [1, 0], 9, torch.bool, [0, 1, 3]),
        ([3, 1], [1, 0, 0], 4, torch.float32, [0, 1, 3]),
        ([3, 1], [1, 0, 0] * 3, 99, torch.float32, [0, 1, 3]),
    ],
    ids=["concatenated", "at both limits", "boolean", "more than positions", "lopsided"],
)
def test_uncoalesced_operands_concatenate_within_bounds(left, right, size, dtype, want, device):
    a, b = (coo([x], [1] * len(x), (size,), dtype=dtype, device=device) for x in (left, right))
    assert (a + b)._indices().tolist() == [want]
    assert (a + b).is_coalesced() == (want == [0, 1, 3])


def test_shorter_batches_are_padded_with_stored_zeros(device):
    expecttest = pytest.importorskip("expecttest")
    a = torch.eye(2, dtype=torch.int64, device=device).repeat(2, 1, 1)
    total = a.to_sparse_csr() + torch.stack([a[0], a[0].flip(0)]).to_sparse_csr()
    expecttest.assert_expected_inline(
        "\n".join(str(array.tolist()) for array in arrays(total)),
        """\
[[0, 2, 4], [0, 2, 4]]
[[0, 1, 0, 1], [0, 1, 0, 1]]
[[2, 0, 0, 2], [1, 1, 1, 1]]""",
    )


def test_result_takes_the_first_layout_and_the_wider_index(device):
    rng = seeded("layouts")
    for first in PLAIN_FORMS:
        for second in PLAIN_FORMS:
            for storage in (["int32"], []):
                a = sparse_sample(rng, first, (6, 6), torch.int32, None, ["int32"], device).tensor
                b = sparse_sample(rng, second, (6, 6), torch.int32, None, storage, device).tensor
                wider = torch.promote_types(arrays(a)[0].dtype, arrays(b)[0].dtype)
                for result in (a + b, a * b):
                    assert (result.layout, arrays(result)[0].dtype) == (a.layout, wider)
                assert arrays(a @ b)[0].dtype is wider


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
def test_halves_accumulate_wide_and_round_once(form, dtype, device):
    ones = torch.ones(6, 6000, dtype=dtype, device=device)
    a, want = stored_as(ones, form), torch.full((6, 6), 6000.0).to(dtype)
    assert_equal(a @ ones.t(), want)
    assert_equal(a @ a.t(), want)
    assert_equal(ops.sddmm(stored_as(ones[:, :6], form), ones, ones.t()), want)
    assert_equal(torch.sparse.mm(a, 20 * ones.t(), "mean"), torch.full_like(want, 20))
    odd = stored_as(
        ones[:, :2049].repeat(1, 2)[:, :2052] * (torch.arange(2052) < 2049).to(ones), form
    )
    minus = torch.full_like(want, -2048).to(device)
    assert_equal(torch.addmm(minus, odd, ones.t()[:2052]), torch.ones_like(want))


def test_many_duplicates_do_not_drift(device):
    count = 300_000
    a = coo(torch.zeros(2, count, dtype=torch.long), torch.full((count,), 0.1), (1, 1)).to(device)
    one = torch.ones(1, 1, device=device)
    for result in (a.coalesce().values(), a.to_dense(), a @ one, one - 1 + a):
        assert result.item() == pytest.approx(30_000, rel=1e-6)


def test_integers_never_pass_through_floats(device):
    big = torch.tensor([[2**62 + 1, 2**62 + 3]], device=device)
    a, x = big.to_sparse_csr(), torch.tensor([[3], [1]], device=device)
    assert_equal(a @ x, big.cpu() @ x.cpu())
    assert_equal(a @ x.to_sparse(), big.cpu() @ x.cpu())
    assert_equal(torch.add(a, a, alpha=2**60 + 1), torch.add(big, big, alpha=2**60 + 1))
    assert_equal(big.clone().add_(a, alpha=2**60 + 1), torch.add(big, big, alpha=2**60 + 1))


@pytest.mark.parametrize("side", [2**16, 2**17 + 1, 3_037_000_499])
def test_shapes_up_to_two_to_the_63_positions(side, device):
    last = side - 1
    a = coo([[last, 0, last], [last, last, last]], [1.0, 2.0, 3.0], (side, side), device=device)
    column = coo([[last], [0]], [10.0], (side, 1), device=device)
    for result, indices, values in [
        (a, [[0, last], [last, last]], [2, 4]),
        (a + a.coalesce(), [[0, last], [last, last]], [4, 8]),
        (a * a.t(), [[last], [last]], [16]),
        (a * column, [[last], [last]], [40]),
        (a * torch.ones(1, 1, device=device).expand(side, side), [[0, last], [last, last]], [2, 4]),
        (a @ a, [[0, last], [last, last]], [8, 16]),
    ]:
        result = result.coalesce()
        assert (result.indices().tolist(), result.values().tolist()) == (indices, values)


def test_wide_csr_needs_no_memory_by_its_columns(device):
    a = torch.sparse_csr_tensor([0, 1, 2], [2**40, 5], [2.0, 3.0], (2, 2**41), device=device)
    assert (a + a).values().tolist() == [4, 6]
    assert (a * a.to_sparse()).values().tolist() == [4, 9]
    assert (a @ a.t()).to_dense().tolist() == [[4, 0], [0, 9]]


@pytest.mark.filterwarnings("ignore")
def test_result_too_large_for_memory_fails_promptly():
    side = 2**23
    a = coo([[0], [0]], [1.0], (side, side))
    column = torch.ones(2**21, 1).to_sparse()
    start = time.monotonic()
    for call in (
        a.to_dense,
        lambda: a + 1,
        lambda: column + column.t(),
        lambda: column @ column.t(),
    ):
        with pytest.raises(RuntimeError):
            call()
    assert time.monotonic() - start < 60  # the work itself would take days


def test_matrices_from_scipy_are_ordinary_input():
    sparse = pytest.importorskip("scipy.sparse")
    a = sparse.random(30, 30, 0.2, "csr", random_state=0)
    product = a @ a
    assert not product.has_sorted_indices
    ours = torch.sparse_csr_tensor(
        *map(torch.from_numpy, (product.indptr, product.indices, product.data)), product.shape
    )
    dense = torch.from_numpy(product.toarray())
    for call in (torch.add, torch.mul, torch.mm):
        torch.testing.assert_close(call(ours, ours).to_dense(), call(dense, dense))
    assert_equal(ours.to_sparse_bsr((2, 3)), dense)
    assert not product.has_sorted_indices and torch.equal(ours.to_dense(), dense)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_results_load_without_the_package(form):
    a = sparse_sample(seeded(form), form, (4, 6, 6), torch.bool)
    file = io.BytesIO()
    torch.save(a.tensor + a.tensor, file)
    assert b"sparsefix" not in file.getvalue()
    file.seek(0)
    with torchsparsefix.unpatched():
        loaded = torch.load(file, weights_only=True)
    assert type(loaded) is torch.Tensor
    assert_equal(loaded * loaded, a.dense)


@pytest.mark.parametrize("source", FORMS, ids=str)
def test_every_layout_converts_to_every_other(source, device):
    rng = seeded(source)
    for target in PLAIN_FORMS:
        for shape in [(6, 6), (6, 6, 6)] * 4:
            fits = source.holds(shape) and target._replace(dense_dim=source.dense_dim).holds(shape)
            if fits and target.layout is not source.layout:
                a = sparse_sample(rng, source, shape, torch.float32, device=device)
                result = stored_as(a.tensor, target)
                assert result.layout is target.layout
                assert_equal(result, a.dense)


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_ten_thousand_calls_leave_memory_flat(layout):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    a, b = ((torch.rand(12, 12) - 0.5).relu().to_sparse(layout=layout) for _ in "ab")
    x = torch.ones(12, 8)
    for call in (lambda: a + b, lambda: a * b, lambda: a @ x, a.to_dense, lambda: ops.coalesce(a)):
        for _ in range(500):
            call()
        before = resident()
        for _ in range(10_000):
            call()
        assert resident() - before < 10_000 * 24  # less than the smallest allocation a call


def test_scalars_are_taken_as_dense_takes_them(device):
    a, nan = torch.eye(2, device=device), torch.full((2, 2), NAN, device=device)
    assert_equal(torch.addmm(a, a.to_sparse(), nan, beta=True, alpha=0), a)
    small, large = (a / 1024).half(), torch.tensor(2.0**17, device=device)
    for factor in (large, large.to_sparse(), 2.0**17):
        assert_equal(small.to_sparse_csr() * factor, 128 * a.half())
    for call in (
        lambda: torch.add(small.to_sparse(), small.to_sparse(), alpha=1e5),
        lambda: torch.addmm(a.char(), a.char().to_sparse(), a.char(), alpha=300),
    ):
        with pytest.raises(RuntimeError, match="overflow"):
            call()


def test_batched_product_of_huge_matrices(device):
    a = coo([[5, 5], [0, 9], [9, 9]], [2.0, 3.0], (2**20,) * 3, device=device)
    assert torch.bmm(a, a).values().tolist() == [6, 9]
