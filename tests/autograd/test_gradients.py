"""First and second derivatives of every operator, from the raw values to a dense result."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

import torchsparsefix
from torchsparsefix import ops, sparse_mode

from ..support.samples import (
    COO,
    CSR,
    FORMS,
    PLAIN_FORMS,
    arrays,
    assert_canonical,
    assert_equal,
    assert_stores,
    decode,
    dense_of,
    seeded,
    sparse_sample,
)

SHAPE = (6, 6)
MATRIX_FORMS = [form for form in FORMS if form.holds(SHAPE)]


def rebuilt(tensor, values):
    *index, _ = arrays(tensor)
    if tensor.layout is COO:
        return torch.sparse_coo_tensor(*index, values, tensor.shape)
    return torch.sparse_compressed_tensor(*index, values, tensor.shape, layout=tensor.layout)


def check_derivatives(function, *operands):
    """Sparse operands are rebuilt from random, strided values, which tests the constructors."""

    def run(*inputs):
        tensors = (
            x[..., 0] if operand.layout is torch.strided else rebuilt(operand, x[..., 0])
            for operand, x in zip(operands, inputs, strict=True)
        )
        return function(*tensors).to_dense() ** 2

    inputs = [
        torch.randn(*arrays(x)[-1].shape, 2, dtype=x.dtype, device=x.device, requires_grad=True)
        for x in operands
    ]
    options = {"fast_mode": True, "nondet_tol": 0 if operands[0].is_cpu else 1e-9}
    assert gradcheck(run, inputs, **options)
    assert gradgradcheck(run, inputs, **options)


def operand(rng, form, shape, dtype, device, pattern=None):
    if form is None:
        return torch.ones(shape, dtype=dtype, device=device)
    pattern = pattern or rng.choice(["sorted", "unsorted", "repeated", "repeated"])
    storage = rng.choice([[], ["int32"]])
    return sparse_sample(rng, form, shape, dtype, pattern, storage, device).tensor


BINARY = {
    "add": (lambda a, b: ops.add(a, b, alpha=-2), [(SHAPE, SHAPE), ((2, 4, 6), (1, 6))]),
    "mul": (ops.mul, [(SHAPE, SHAPE), ((2, 4, 6), (4, 1)), ((2, 4, 6), (2, 4, 6))]),
    "spmm": (ops.spmm, [((4, 6), SHAPE), ((2, 4, 6), SHAPE), ((4, 6), (6,))]),
    "sparse.mm": (torch.sparse.mm, [((4, 6), SHAPE)]),
    "sparse.addmm": (
        lambda a, b: torch.sparse.addmm(ops.mul(a, 3), a, b, beta=2, alpha=-1),
        [(SHAPE, SHAPE)],
    ),
}


@pytest.mark.sampled(12)
@pytest.mark.parametrize("left", [*FORMS, None], ids=str)
@pytest.mark.parametrize("name", BINARY)
def test_binary_operator(name, left, device):
    rng, (function, shapes), checked = seeded(name, left), BINARY[name], 0
    for a_shape, b_shape in shapes:
        partners = [form for form in FORMS if form.holds(b_shape)]
        for right in (
            {left, None, *rng.sample(partners, 2)} & {None, *partners} if left else partners
        ):
            if left is None or left.holds(a_shape):
                dtype = rng.choice([torch.float64, torch.complex128])
                a = operand(rng, left, a_shape, dtype, device)
                check_derivatives(function, a, operand(rng, right, b_shape, dtype, device))
                checked += 1
    if not checked:
        pytest.skip("this form cannot hold a matrix")


@pytest.mark.sampled(5)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_unary_operator_and_sddmm(form, dtype, device):
    rng = seeded(form, dtype)
    for shape, pattern in itertools.product([(4, 6), (2, 4, 6)], ["repeated", "empty"]):
        if form.holds(shape):
            a = operand(rng, form, shape, dtype, device, pattern)
            for function in (
                ops.to_dense,
                ops.coalesce,
                torch.Tensor.coalesce,
                ops.eliminate_zeros,
            ):
                check_derivatives(function, a)
            x, y = (operand(rng, None, size, dtype, device) for size in [(4, 3), (3, 6)])
            check_derivatives(lambda x, y, a=a: torch.ops.sparsefix.sddmm(a, x, y), x, y)


@pytest.mark.sampled(10)
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("form", MATRIX_FORMS, ids=str)
def test_reduction(form, reduce, device):
    for pattern in ("sorted", "repeated", "single", "empty"):
        a = operand(seeded(form, reduce), form, SHAPE, torch.float64, device, pattern)
        x = torch.ones(6, 3, dtype=torch.float64, device=device)
        check_derivatives(lambda a, x: torch.sparse.mm(a, x, reduce), a, x)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("source", PLAIN_FORMS, ids=str)
def test_conversion(source, device):
    rng = seeded(source)
    for target, pattern in itertools.product(PLAIN_FORMS, ["sorted", "repeated"]):

        def convert_and_multiply(a, x, target=target):
            return torch.sparse.mm(
                a.to_sparse(layout=target.layout, blocksize=target.block or None), x
            )

        if target.layout is not source.layout:
            for dtype in (torch.float64, torch.complex128):
                a = operand(rng, source, SHAPE, dtype, device, pattern)
                check_derivatives(convert_and_multiply, a, a.to_dense())


MODE_CALLS = {
    "+": lambda a, b, x: a + b,
    "+ dense": lambda a, b, x: x[0] + a,
    "-": lambda a, b, x: a - b,
    "number -": lambda a, b, x: 1 - a,
    "*": lambda a, b, x: a * b,
    "* vector": lambda a, b, x: x[0] * a * 2,
    "@": lambda a, b, x: a @ b @ x,
    "@ batch": lambda a, b, x: torch.matmul(a, other=x.expand(2, 6, 6)),
    "linalg.matmul": lambda a, b, x: torch.linalg.matmul(a, x),
    "dense @": lambda a, b, x: x @ a,
    "mm": lambda a, b, x: a.t().mm(x),
    "mv": lambda a, b, x: torch.mv(a, x[0]),
    "addmm": lambda a, b, x: torch.addmm(b, a, x, beta=2),
    "addmv": lambda a, b, x: torch.addmv(x[1], a, x[0], beta=0),
    "linear": lambda a, b, x: F.linear(x.view(2, 3, 6), a, bias=x[0]),
    "to_dense": lambda a, b, x: a.to_dense() * x,
}


def leaves(rng, first, second, device):
    a, b = (
        sparse_sample(rng, form, SHAPE, torch.float64, None, [], device) for form in (first, second)
    )
    x = torch.randint(-3, 4, SHAPE, dtype=torch.float64)
    ours = [tensor.to(device).clone().requires_grad_() for tensor in (a.tensor, b.tensor, x)]
    return a, b, ours, [tensor.requires_grad_() for tensor in (a.dense, b.dense, x)]


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", MODE_CALLS)
def test_leaf_accumulates_a_gradient_with_its_layout_and_pattern(name, device):
    rng, call = seeded(name), MODE_CALLS[name]
    for first, second in itertools.product(PLAIN_FORMS, PLAIN_FORMS):
        a, b, ours, dense = leaves(rng, first, second, device)
        for _ in range(2):
            with sparse_mode():
                (call(*ours).to_dense() ** 2).sum().backward()
            (call(*dense) ** 2).sum().backward()
        for sample, leaf, twin in zip((a, b), ours, dense, strict=False):
            if twin.grad is not None:
                assert leaf.grad.layout is leaf.layout
                assert_equal(leaf.grad, twin.grad * sample.stored)
                assert_stores(leaf.grad, sample.stored)
                if leaf.layout is COO:  # PyTorch drops the flag when it stores a COO gradient
                    continue
                if "repeated" in sample.description:
                    assert_canonical(leaf.grad)
                else:
                    assert all(map(torch.equal, arrays(leaf.grad)[:2], arrays(leaf)[:2]))
        if dense[2].grad is not None:
            assert ours[2].grad.layout is torch.strided
            assert_equal(ours[2].grad, dense[2].grad)


@pytest.mark.parametrize("name", MODE_CALLS)
def test_pytorchs_own_formulas_are_right_or_raise(name):
    rng, call, worked = seeded(name), MODE_CALLS[name], set()
    for first, second in itertools.product(PLAIN_FORMS, PLAIN_FORMS):
        a, b, ours, dense = leaves(rng, first, second, "cpu")
        try:
            grads = torch.autograd.grad(
                (call(*ours).to_dense() ** 2).sum(), ours, allow_unused=True
            )
        except RuntimeError:
            continue
        wanted = torch.autograd.grad((call(*dense) ** 2).sum(), dense, allow_unused=True)
        for got, want, stored in zip(grads, wanted, (a.stored, b.stored, True), strict=True):
            if want is not None:
                assert_equal(dense_of(got) * stored, want * stored)
        worked.add((first.layout, second.layout))
    assert {(COO, COO), (CSR, CSR)} <= worked


def test_plain_product_keeps_stocks_dense_gradient(device):
    a = torch.eye(2, device=device).to_sparse().requires_grad_()
    (a @ torch.ones(2, 3, device=device)).sum().backward()
    assert a.grad.tolist() == [[3, 3], [3, 3]]


def test_huge_dense_gradient_warns_once():
    torchsparsefix._autograd.dense._warned.clear()
    a = torch.sparse_coo_tensor([[0], [0]], [1.0], (20_000, 20_000), requires_grad=True)
    x = torch.ones(20_000, 1)
    with pytest.warns(UserWarning, match=r"1\.5 GiB.*torch\.sparse\.mm.*sparse_mode") as caught:
        with torch.no_grad():
            a @ x
        torch.sparse.mm(a, x), sparse_mode()(torch.mm)(a, x), a.detach() @ x
        assert not caught
        a @ x, a @ x
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("source", PLAIN_FORMS[:4], ids=str)
@pytest.mark.parametrize("target", PLAIN_FORMS[:4], ids=str)
def test_no_dense_matrix_between_values_and_loss(source, target, device):
    side = 1_000_000  # a dense matrix would take 4 TB
    values = torch.tensor([2.0, 3.0], device=device, requires_grad=True)
    x = torch.arange(side, dtype=torch.float32, device=device)[:, None].requires_grad_()
    a = torch.sparse_coo_tensor(torch.tensor([[4, 0], [1, 5]], device=device), values, (side, side))
    if source.layout is not COO:
        a = a.to_sparse(layout=source.layout, blocksize=source.block or None)
        a = rebuilt(a, a.values())
    a = a.to_sparse(layout=target.layout, blocksize=target.block or None)
    (grad,) = torch.autograd.grad(torch.sparse.mm(a, x).square().sum(), values, create_graph=True)
    assert grad.tolist() == [4, 150]
    assert torch.autograd.grad(grad.sum(), values)[0].tolist() == [2, 50]


def test_repeated_columns_of_a_leaf_share_the_gradient_of_a_maximum(device):
    a = torch.sparse_csr_tensor([0, 2], [0, 0], [1.0, 2.0], (1, 1), device=device).requires_grad_()
    x = torch.tensor([[3.0, -4.0]], device=device)
    torch.sparse.mm(a, x, "amax").sum().backward()
    assert a.grad.values().tolist() == [-1]
    with pytest.raises(RuntimeError, match="coalesce it first"):
        torch.sparse.mm(a.clone(), x, "amax")


@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
def test_in_place_changes_cannot_corrupt_a_gradient(form, device):
    a = operand(seeded(form), form, SHAPE, torch.float64, device, "sorted").requires_grad_()
    x = torch.ones(SHAPE, dtype=torch.float64, device=device, requires_grad=True)
    loss = torch.sparse.mm(a, x).relu_().sum()
    with torch.no_grad():
        a.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    total = ops.mul(a, 3)
    with torch.no_grad():
        total.add_(x.to_sparse())
    assert_equal(torch.autograd.grad(total.to_dense().sum(), a)[0], 3.0 * decode(a)[1].double())


def test_forward_mode_is_right_or_raises():
    def by_pairs(a, x):
        return torchsparsefix.compat.spmm(a.indices(), a.values(), 2, 2, x)

    a = torch.eye(2).to_sparse()
    with torch.autograd.forward_ad.dual_level():
        x = torch.autograd.forward_ad.make_dual(torch.ones(2, 2), torch.ones(2, 2))
        for product in (ops.spmm, torch.sparse.mm, by_pairs):
            with pytest.raises(NotImplementedError, match="forward"):
                product(a, x)


@pytest.mark.parametrize("layout", [COO, CSR], ids=str)
def test_gradcheck_takes_a_sparse_input(layout):
    a = torch.eye(3).double().to_sparse(layout=layout).requires_grad_()
    for function in (lambda a: torch.sparse.mm(a, torch.ones(3, 2).double()), ops.to_dense):
        assert gradcheck(function, a, masked=True)


def test_numpy_and_tensor_coefficients_keep_the_gradient_sparse():
    numpy, x = pytest.importorskip("numpy"), torch.ones(2, 2)
    for two in (numpy.float32(2), numpy.int64(2), torch.tensor(2.0)):
        a = torch.eye(2).to_sparse_csr().requires_grad_()
        with sparse_mode():
            torch.addmm(x, a * two, x, alpha=two).sum().backward()
        ops.add(x, a, alpha=two).sum().backward()
        assert a.grad.values().tolist() == [10, 10]


DENSE_RESULTS = {
    "sum": torch.sparse.mm,
    "mean": lambda a, x: torch.sparse.mm(a, x, "mean"),
    "amax": lambda a, x: torch.sparse.mm(a, x, "amax"),
    "reversed": lambda a, x: torch.sparse.mm(x, a),
    "addmm": lambda a, x: torch.sparse.addmm(x, a, x, alpha=2),
    "add": ops.add,
    "to_dense": lambda a, x: ops.mul(a, x).to_dense(),
}


@pytest.mark.parametrize("form", PLAIN_FORMS[:4], ids=str)
@pytest.mark.parametrize("name", DENSE_RESULTS)
def test_dense_result_takes_a_sparse_gradient(name, form, device):
    a = operand(seeded(form), form, SHAPE, torch.float64, device, "sorted").requires_grad_()
    x = torch.randn(SHAPE, dtype=torch.float64, device=device, requires_grad=True)
    ids, grads = torch.tensor([4, 0, 4], device=device), []
    for sparse in (True, False):
        loss = F.embedding(ids, DENSE_RESULTS[name](a, x), sparse=sparse).square().sum()
        grads.append(torch.autograd.grad(loss, (a, x)))
    torch.testing.assert_close(*grads)


def test_expanded_tensor_needs_no_gradient_of_its_own_size(device):
    side = 1_000_000
    w = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    a = torch.sparse_coo_tensor(torch.tensor([[0, 7], [3, 7]], device=device), w, (side, side))
    (grad,) = torch.autograd.grad(ops.mul(a, 2).sum() ** 2, w, create_graph=True)
    assert torch.autograd.grad(grad.sum(), w)[0].tolist() == [16, 16]
    scale = torch.ones(side, device=device, requires_grad=True)
    ops.mul(a.detach(), scale[:, None].expand(side, side)).sum().backward()
    assert scale.grad[:8].tolist() == [1, 0, 0, 0, 0, 0, 0, 2]
