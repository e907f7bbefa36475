"""The fused CPU kernels, in each instruction set, against dense PyTorch in double precision."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode

from torchsparsefix import ops, prepare, sparse_mode
from torchsparsefix._primitives import backends
from torchsparsefix.nn import SparseLinear

from ..support.settings import has_cpu_kernels, instruction_sets, threads, without_fast_paths

pytestmark = pytest.mark.skipif(not has_cpu_kernels("cpu"), reason="these kernels are the CPU's")

REALS = [torch.float32, torch.float64]
# Around one vector, one block of a sum, and one chunk of entries.
LENGTHS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 0, 0, 129, 257, 513, 1025, 2048, 2049, 4100]


@pytest.fixture(params=instruction_sets())
def each_set(request):
    with backends.using(request.param):
        yield


class Seen(TorchDispatchMode):
    def __enter__(self):
        self.names = set()
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.name().partition("::")[2])
        return func(*args, **(kwargs or {}))


def ragged(dtype, lengths=(*LENGTHS, *[1, 0, 3] * 200, *LENGTHS[:14]), cols=4100):
    """A dense matrix with so many non-zeros in each row."""
    kept = torch.rand(len(lengths), cols).argsort(1) < torch.tensor(lengths)[:, None]
    return (torch.rand(kept.shape, dtype=dtype) + 0.5) * kept


def pruned(shape, block, dtype, density=0.4):
    kept = torch.rand(shape[0] // block[0], shape[1] // block[1]) < density
    kept[0], kept[-1] = True, False
    kept = kept.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    dense = (torch.rand(shape, dtype=dtype) + 0.5) * kept
    return dense, dense.to_sparse_csr() if block == (1, 1) else dense.to_sparse_bsr(block)


def close(found, exact):
    assert found.shape == exact.shape
    tolerance = 2e-5 if found.dtype is torch.float32 else 1e-12
    torch.testing.assert_close(found.double(), exact.double(), rtol=tolerance, atol=tolerance)


def test_the_usual_calls_reach_the_fused_kernels():
    p, x = prepare(torch.rand(8, 8).to_sparse_csr()), torch.rand(8, 8, requires_grad=True)
    blocks = prepare(torch.rand(8, 8).to_sparse_bsr(2))
    with Seen() as seen:
        F.linear(x, p), blocks @ x, p @ torch.ones(8), torch.sparse.softmax(p, 1)
        F.scaled_dot_product_attention(x, x, x, p).sum().backward()
    wanted = {"_linear", "_block_product", "_spmv", "_softmax", "_attention", "_attention_backward"}
    assert wanted <= seen.names


@pytest.mark.parametrize("dtype", REALS)
def test_vector_products_and_sums_of_rows_of_every_length(each_set, dtype):
    dense = ragged(dtype)
    a = dense.to_sparse_csr()
    for matrix, exact in ((a, dense.double()), (a.t(), dense.double().t())):
        for form in (matrix, prepare(matrix), prepare(matrix.t()).t()):
            size = matrix.shape[1]
            x = torch.rand(2 * size, dtype=dtype)
            for vector in (x[:size], x[::2], x[:1].expand(size)):
                close(form @ vector, exact @ vector.double())
            for dim in (0, 1, -1):
                close(form.sum(dim), exact.sum(dim))
                close(form.mean(dim, keepdim=True), exact.mean(dim, keepdim=True))


@pytest.mark.parametrize("dtype", REALS)
def test_long_rows_give_the_same_bits_whatever_the_vector_s_stride(each_set, dtype):
    """Only adjacent elements are summed in registers. No row has the column of the NaN."""
    dense = ragged(dtype, [64, 65, 0, 300, 1, 127, 700, 1500, 80] * 9, 2000)
    dense[:, 0] = 0
    a, x = dense.to_sparse_csr(), torch.randn(2000, 2, dtype=dtype)[:, 0]
    exact, x[0] = dense.double() @ x.double(), math.nan
    for form in (a, prepare(a)):
        close(form @ x.contiguous(), exact)
        assert torch.equal(form @ x.contiguous(), form @ x)


def test_a_nan_stays_in_its_row_and_column(each_set):
    dense = ragged(torch.float32, [3, 0, 5, 20, 1] * 100, 300)
    dense[7, 11], dense[8, 12] = math.nan, math.inf
    a = dense.to_sparse_csr()
    for dim in (0, 1):
        torch.testing.assert_close(a.sum(dim), dense.sum(dim), equal_nan=True)
    weights = torch.sparse.softmax(a, 1).to_dense()
    assert weights.isnan().any(1).nonzero().flatten().tolist() == [7, 8]


def test_a_transposed_vector_product_sums_repeats_first_and_names_a_bad_index():
    count = 600
    pointers, values = torch.arange(0, 2 * count + 1, 2), torch.tensor([1.0, -1.0]).repeat(count)
    columns = (torch.arange(count) % 5).repeat_interleave(2)
    a = torch.sparse_csr_tensor(pointers, columns, values, (count, 5), check_invariants=False)
    assert (a.t() @ torch.full((count,), 3e38)).tolist() == [0] * 5
    columns[901] = 5
    for call in (lambda: a.t() @ torch.ones(count), lambda: a.sum(0)):
        with pytest.raises(RuntimeError, match=r"901\D+5"):
            call()
    assert a.sum(1).tolist() == [0] * count  # which follows no column index


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("block", [(1, 1), (2, 2), (3, 1), (1, 3), (5, 8), (16, 16), (6, 48)])
def test_products_with_tiles_of_every_width(each_set, dtype, block):
    dense, a = pruned((240, 288), block, dtype)
    p, bias = prepare(a), torch.rand(240, dtype=dtype)
    for width in (1, 2, 3, 5, 8, 15, 16, 17, 40, 65, 130):
        x = torch.rand(width, 288, dtype=dtype)
        exact = x.double() @ dense.double().t()
        close(F.linear(x, p, bias), exact + bias)
        close(F.linear(x, a), exact)
        close(a @ x.t(), exact.t())
        close(exact.to(dtype) @ p, exact @ dense.double())


@pytest.mark.parametrize("block", [(1, 1), (4, 2)])
def test_a_linear_layer_takes_any_strides_and_dimensions(block):
    dense, a = pruned((36, 20), block, torch.float32)
    p, bias, x = prepare(a), torch.rand(72)[::2], torch.rand(6, 20, 40)
    views = x[0, 0, ::2], x[0, :, :20], x[0].t(), x[..., ::2], x[0, :1, :20].expand(9, 20)
    for view in (*views, x.mT[None], x[:1, :1, :20], x[:0, :, :20], x[0, :, :1].expand(20, 20)):
        out = F.linear(view, p, bias)
        close(out, F.linear(view.double(), dense.double(), bias.double()))
        assert out.is_contiguous() and torch.equal(out, F.linear(view.contiguous(), p, bias))


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("block", [(1, 1), (2, 4)])
def test_a_last_tile_of_one_token_that_is_not_packed(each_set, dtype, block):
    dense, a = pruned((8, 8), block, dtype)
    x = torch.rand(8, 129, dtype=dtype)
    for view in (x.t(), x[0, :, None].expand(129, 8)):
        close(F.linear(view, a), view.double() @ dense.double().t())


@pytest.mark.parametrize("dtype", REALS)
def test_a_linear_layer_in_panels_of_every_width(each_set, dtype):
    """Many features, and many entries in a row. The last band and the last tile are partial."""
    dense = pruned((150, 701), (1, 1), dtype)[0]
    dense[5, 300:], dense[6, :600] = 0, 0
    p, bias = prepare(dense.to_sparse_csr()), torch.rand(150, dtype=dtype)
    line = 64 // dtype.itemsize
    for tokens in (2 * line, 3 * line, 4 * line, 6 * line, 8 * line + 3):
        x = torch.rand(tokens, 701, dtype=dtype)
        close(F.linear(x, p, bias), F.linear(x.double(), dense.double(), bias.double()))


def test_a_linear_layer_with_more_features_than_a_tile_holds():
    for block, tokens in (((1, 1), 5), ((2, 2), 129)):
        dense, a = pruned((20, 70_000), block, torch.float32, 0.05)
        x = torch.rand(tokens, 70_000)
        close(F.linear(x, prepare(a)), x.double() @ dense.double().t())


def test_a_long_row_of_blocks_does_not_drift(each_set):
    count = 50_000
    arrays = torch.tensor([0, count]), torch.arange(count), torch.full((count, 2, 2), 0.1)
    a = torch.sparse_bsr_tensor(*arrays, (2, 2 * count))
    for width in (1, 20):
        assert ((a @ torch.ones(2 * count, width)) / 10_000 - 1).abs().max() < 3e-6


def test_blocks_may_be_unsorted_and_repeated_but_not_out_of_bounds():
    columns, values = torch.tensor([2, 0, 2, 1]), torch.rand(4, 2, 2)
    a = torch.sparse_bsr_tensor([0, 3, 4], columns, values, (4, 6), check_invariants=False)
    x = torch.rand(6, 3)
    close(a @ x, a.to_dense() @ x)
    close(x.t() @ a.t(), x.t() @ a.to_dense().t())
    columns[3] = 3
    for call in (lambda: a @ x, lambda: x.t() @ a.t()):
        with pytest.raises(RuntimeError, match=r"_indices\[3\] is 3"):
            call()


@pytest.mark.parametrize("block", [(1, 1), (2, 3)])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_tiled_products_have_first_and_second_derivatives(block, is_prepared):
    a = pruned((6, 6), block, torch.float64)[1]

    def products(values, x, bias):
        with sparse_mode():
            arrays = a.crow_indices(), a.col_indices(), values
            plain = torch.sparse_compressed_tensor(*arrays, a.shape, layout=a.layout)
            w = prepare(a).with_values(values) if is_prepared else plain
            return F.linear(x, w, bias), F.linear(x[0, 0], w), w @ x[0].t(), x @ w

    shapes = a.values().shape, (2, 2, 6), (6,)
    operands = [torch.rand(x, dtype=torch.float64, requires_grad=True) for x in shapes]
    assert gradcheck(products, operands, fast_mode=True)
    assert gradgradcheck(products, operands, fast_mode=True)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_of_rows_of_every_length(each_set, dtype, name):
    dense = ragged(dtype) * 30
    a, function = dense.to_sparse_csr(), getattr(torch.sparse, name)
    exact = getattr(torch, name)(dense.double().where(dense != 0, -math.inf), 1)[dense != 0]
    found = function(a, 1)
    torch.testing.assert_close(
        found.values().double(), exact, rtol=100 * torch.finfo(dtype).eps, atol=1e-6
    )
    assert torch.equal(found.col_indices(), a.col_indices())
    assert found.col_indices().data_ptr() != a.col_indices().data_ptr()
    for other in (function(a.t(), 0), function(prepare(a), -1)):
        assert torch.equal(other.values(), found.values())


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_has_first_and_second_derivatives(name):
    p = prepare(ragged(torch.float64, [3, 0, 1, 4], 5).to_sparse_csr())
    values = torch.rand(8, dtype=torch.float64, requires_grad=True)

    def function(values):
        return getattr(torch.sparse, name)(p.with_values(values), 1).values()

    assert gradcheck(function, values) and gradgradcheck(function, values)


def attend(mask, operands, upstream, **options):
    operands = [x.detach().requires_grad_() for x in operands]
    torch.manual_seed(1)
    out = F.scaled_dot_product_attention(*operands[1:], mask(operands[0]), **options)
    return out, *torch.autograd.grad(out, operands, upstream, materialize_grads=True)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize(("width", "value_width"), [(16, 16), (1, 1), (5, 70)])
def test_attention_over_rows_of_every_length(each_set, dtype, width, value_width):
    p = prepare(ragged(dtype, [*LENGTHS, *[1, 0, 3] * 30]).to_sparse_csr())
    rows, cols = p.shape
    q = torch.randn(rows, 2, 3, width, dtype=dtype).permute(1, 2, 0, 3)
    k = torch.randn(2, 1, width, cols, dtype=dtype).mT
    v = torch.randn(3, cols, value_width, dtype=dtype)
    upstream, allowed = torch.randn(2, 3, rows, value_width, dtype=dtype), p.values() > 0.8
    operands = p.values(), q, k, v
    for mask, options in (
        (p.with_values, {"scale": 0.7}),
        (lambda values: p.with_values(allowed), {}),
    ):
        with without_fast_paths():
            exact = attend(mask, [x.double() for x in operands], upstream.double(), **options)
        for pair in zip(attend(mask, operands, upstream, **options), exact, strict=True):
            close(pair[0] / 10, pair[1] / 10)


def test_attention_drops_what_its_reference_drops():
    p = prepare(ragged(torch.float64, [3, 0, 9, 1] * 5, 20).to_sparse_csr())
    *heads, upstream = torch.randn(4, 3, 20, 4, dtype=torch.float64)
    found = attend(p.with_values, [p.values(), *heads], upstream, dropout_p=0.4)
    with without_fast_paths():
        exact = attend(p.with_values, [p.values(), *heads], upstream, dropout_p=0.4)
    for pair in zip(found, exact, strict=True):
        close(*pair)


def test_attention_saves_its_operands_alone_and_has_second_derivatives():
    p = prepare(ragged(torch.float64, [3, 0, 4, 1], 4).to_sparse_csr())
    x = torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True)
    bias, saved = p.values().detach().requires_grad_(), []

    def function(x, bias):
        return F.scaled_dot_product_attention(x, x, x, p.with_values(bias))

    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = function(x, bias)
    assert {t.data_ptr() for t in saved} == {x.data_ptr(), bias.data_ptr()}
    upstream = torch.randn_like(out)
    nested = torch.autograd.grad(out, (x, bias), upstream, create_graph=True)
    for pair in zip(nested, torch.autograd.grad(out, (x, bias), upstream), strict=True):
        close(*pair)
    assert gradgradcheck(function, (x, bias), fast_mode=True)


def test_attention_of_many_heads_goes_in_rounds():
    p = prepare(ragged(torch.float32, [250] * 300, 300).to_sparse_csr())
    *heads, upstream = torch.randn(4, 11, 300, 2)
    with without_fast_paths():
        exact = attend(p.with_values, [p.values(), *heads], upstream)
    for pair in zip(attend(p.with_values, [p.values(), *heads], upstream), exact, strict=True):
        close(*pair)


RECORDED = {
    "linear": lambda w, x: F.linear(x.view(2, 3, 6), w, x[0]),
    "left": lambda w, x: w @ x,
    "right": lambda w, x: x @ w,
    "softmax": lambda w, x: torch.sparse.softmax(w, 1) @ x,
    "attention": lambda w, x: F.scaled_dot_product_attention(x, x, x, w),
}


def recorded(name, block):
    """A function of a matrix's values and a dense matrix, and those two."""
    p = prepare(pruned((6, 6), block, torch.float64)[1])
    operands = p.values().detach(), torch.rand(6, 6, dtype=torch.float64)
    operands = tuple(x.requires_grad_() for x in operands)
    return lambda values, x: RECORDED[name](p.with_values(values), x), operands


@pytest.mark.parametrize("block", [(1, 1), (2, 3)])
@pytest.mark.parametrize("name", RECORDED)
def test_the_backward_pass_of_an_eager_call_can_be_transformed(name, block):
    function, operands = recorded(name, block)
    out = function(*operands)
    upstream = torch.randn_like(out)

    def pull(v):
        return torch.autograd.grad(out, operands, v, retain_graph=True, create_graph=True)

    for pair in zip(torch.func.jvp(pull, (upstream,), (upstream,))[1], pull(upstream), strict=True):
        close(*pair)
    pushed = torch.func.grad(lambda v: sum(x.sum() for x in pull(v)))(upstream)
    close((pushed * upstream).sum(), sum(x.sum() for x in pull(upstream)))


@pytest.mark.parametrize("block", [(1, 1), (2, 3)])
def test_a_linear_layer_has_a_vectorized_jacobian(block):
    layer = SparseLinear(pruned((6, 6), block, torch.float64)[1], torch.rand(6).double())

    def function(values, bias, x):
        return torch.func.functional_call(layer, {"values": values, "bias": bias}, x)

    operands = layer.values, layer.bias, torch.rand(2, 3, 6).double()
    jacobian = functools.partial(torch.autograd.functional.jacobian, function, operands)
    for pair in zip(jacobian(vectorize=True), jacobian(), strict=True):
        close(*pair)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_taken_rows_are_those_of_the_general_path(each_set, index_dtype):
    dense = ragged(torch.float32, [*LENGTHS[:16], *[1, 0, 3] * 30, 2], 200)
    a = dense.to_sparse_csr()
    rows = torch.cat([torch.randint(-len(dense), len(dense), (600,)), torch.tensor([-1, 0, -1])])
    for dtype, chosen in itertools.product(
        (torch.bool, torch.float16, torch.float32, torch.complex128), (rows, rows[::7], rows[:0])
    ):
        arrays = a.crow_indices().to(index_dtype), a.col_indices().to(index_dtype)
        b = torch.sparse_csr_tensor(*arrays, a.values().to(dtype), a.shape)
        with without_fast_paths():
            expected = b[chosen]
        assert torch.equal(expected.to_dense(), dense.to(dtype)[chosen])
        for found in (b[chosen], b.index_select(0, chosen), b.t()[:, chosen].t()):
            for name in ("crow_indices", "col_indices", "values"):
                pair = getattr(found, name)(), getattr(expected, name)()
                torch.testing.assert_close(*pair, rtol=0, atol=0)


def test_taken_rows_are_made_canonical_and_checked():
    pointers, columns = torch.tensor([0, 3, 4, 5]), torch.tensor([2, 0, 2, 1, 9])
    a = torch.sparse_csr_tensor(pointers, columns, torch.ones(5), (3, 3), check_invariants=False)
    found = a[torch.tensor([1, 0])]
    assert (found.col_indices().tolist(), found.values().tolist()) == ([1, 0, 2], [1, 1, 2])
    with pytest.raises(RuntimeError, match=r"col_indices\D+4\D+9"):
        a[torch.tensor([2])]
    columns[4] = 0
    with pytest.raises(IndexError, match="index -4 is out of bounds"):
        a[torch.tensor([-4])]
    pointers[1] = 7
    with pytest.raises(RuntimeError, match="crow_indices"):
        a[torch.tensor([0])]


def test_results_do_not_depend_on_the_threads():
    a = ragged(torch.float32, [40, 3, 0, 300] * 250, 1000).to_sparse_csr()
    p, x = prepare(a), torch.randn(70, 1000)
    blocks = pruned((1000, 1000), (4, 4), torch.float32, 0.1)[1]
    *heads, upstream = torch.randn(4, 3, 1000, 8)

    def everything():
        products = a @ x[0], a.t() @ x[0], F.linear(x, p), ops.spmm(blocks, x.t())
        attention = attend(p.with_values, [p.values(), *heads], upstream)
        return *products, torch.sparse.softmax(a, 1).values(), *attention

    alone = everything()
    with threads(3):
        assert all(map(torch.equal, alone, everything()))
