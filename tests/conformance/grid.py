"""The conformance grid: operator x layout x dtype x storage x pattern, and what dense says of each.

Pairs of forms and shapes are enumerated. Dtype, pattern and storage are drawn from a seed for each.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from torchsparsefix import ops

from ..samples import (
    COO,
    DTYPES,
    FORMS,
    Sample,
    dense_sample,
    entries,
    sparse_sample,
    wide,
)

DENSE = None  # the form of a dense operand


class Case(NamedTuple):
    name: str
    call: Callable
    operands: tuple
    want: torch.Tensor | None  # None if dense refuses
    stored: torch.Tensor | None = None  # None if the result is dense
    canonical: bool = True

    def run(self):
        return self.call(*(x.tensor if isinstance(x, Sample) else x for x in self.operands))

    def __str__(self):
        operands = (x.description if isinstance(x, Sample) else repr(x) for x in self.operands)
        return f"{self.name}({'; '.join(operands)})"


def _sample(rng, form, shape, dtype, device):
    if form is DENSE:
        return dense_sample(rng, shape, dtype, device=device)
    return sparse_sample(rng, form, shape, dtype, device=device)


def _pairs(shapes):
    for (left, right), a, b in itertools.product(shapes, [*FORMS, DENSE], [*FORMS, DENSE]):
        if (a or b) and (a is DENSE or a.holds(left)) and (b is DENSE or b.holds(right)):
            yield a, left, b, right


def _unless_refused(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except RuntimeError:
        return None


def _is_sparse(*samples):
    return all(sample.tensor.layout is not torch.strided for sample in samples)


ELEMENTWISE_SHAPES = [
    *(
        (shape, shape)
        for shape in [(4, 6), (2, 4, 6), (2, 2, 2, 6), (5,), (), (0, 6), (4, 0), (0, 4, 6)]
    ),
    *itertools.chain.from_iterable(
        [pair, pair[::-1]]
        for pair in [
            ((4, 6), (1, 6)),
            ((4, 6), (4, 1)),
            ((4, 6), (6,)),
            ((4, 6), ()),
            ((4, 1), (1, 6)),
            ((2, 4, 6), (4, 6)),
            ((2, 4, 1), (1, 4, 6)),
            ((1, 6), (0, 6)),
        ]
    ),
    ((4, 6), (6, 4)),
]


def _elementwise_operands(rng, device):
    for a_form, left, b_form, right in _pairs(ELEMENTWISE_SHAPES):
        first = rng.choice(DTYPES)
        second = first if rng.random() < 0.6 else rng.choice(DTYPES)
        if (
            torch.result_type(torch.empty(left, dtype=first), torch.empty(right, dtype=second))
            in DTYPES
        ):
            yield (
                _sample(rng, a_form, left, first, device),
                _sample(rng, b_form, right, second, device),
            )


def _add_oracle(function, a, b, alpha):
    """Dense's dtype and refusals. Halves round once, which dense does only for some elements."""
    want = _unless_refused(function, a, b, alpha=alpha)
    if want is not None and want.dtype in (torch.float16, torch.bfloat16):
        exact = function(a.to(want.dtype).double(), b.to(want.dtype).double(), alpha=alpha)
        return exact.to(want.dtype)
    return want


def add_cases(rng, device):
    for a, b in _elementwise_operands(rng, device):
        name, dense = rng.choice([("add", torch.add), ("sub", torch.sub), ("ops.add", torch.add)])
        alpha = rng.choice([1, 1, 1, 2, -1, 0.5, True, 1j])
        function = ops.add if name == "ops.add" else dense
        want = _add_oracle(dense, a.dense, b.dense, alpha)
        stored = a.stored | b.stored if want is not None and _is_sparse(a, b) else None
        loose = all(x.tensor.layout is COO and not x.tensor.is_coalesced() for x in (a, b))
        call = lambda a, b, alpha, function=function: function(a, b, alpha=alpha)  # noqa: E731
        yield Case(name, call, (a, b, alpha), want, stored, not loose)


def mul_cases(rng, device):
    for a, b in _elementwise_operands(rng, device):
        want = _unless_refused(torch.mul, a.dense, b.dense)
        stored = None if want is None else a.stored & b.stored
        sparse = a if _is_sparse(a) else b
        scaling = not _is_sparse(a, b) and sparse.tensor.layout is COO
        scaling = scaling and want is not None and want.shape == sparse.dense.shape
        function = rng.choice([torch.mul, ops.mul, torch.ops.sparsefix.mul])
        yield Case("mul", function, (a, b), want, stored, not scaling)


def _singles(rng, device, shapes):
    for form, shape, dtype in itertools.product(FORMS, shapes, DTYPES):
        if form.holds(shape):
            yield sparse_sample(rng, form, shape, dtype, device=device)


def scalar_cases(rng, device):
    for a in _singles(rng, device, [(4, 6), (2, 4, 6), ()]):
        number = rng.choice([3, -0.5, True, 0, 2j])
        if torch.result_type(a.dense, number) in DTYPES:
            want = a.dense * number
            call = rng.choice([lambda a, x: a * x, lambda a, x: x * a, ops.mul])
            yield Case("scale", call, (a, number), want, a.stored, a.tensor.layout is not COO)
            yield Case("shift", lambda a, x: a + x, (a, number), a.dense + number)


def unary_cases(rng, device):
    for a in _singles(rng, device, [(4, 6), (2, 4, 6), (2, 2, 2, 6), (5,), (), (0, 6), (2, 0, 6)]):
        yield Case("to_dense", rng.choice([torch.Tensor.to_dense, ops.to_dense]), (a,), a.dense)
        yield Case("ops.coalesce", ops.coalesce, (a,), a.dense, a.stored)
        yield Case("eliminate_zeros", ops.eliminate_zeros, (a,), a.dense, a.dense != 0)
        # The method hands back a tensor that is canonical already, with whatever strides it has.
        if a.tensor.layout is COO or "strided" not in a.description:
            yield Case("coalesce", torch.Tensor.coalesce, (a,), a.dense, a.stored)


def _matmul(a, b):
    return (wide(a) @ wide(b)).to(a.dtype)


def _product_case(name, call, a, b):
    want = _unless_refused(_matmul, a.dense, b.dense)
    stored = _matmul(a.stored, b.stored) if want is not None and _is_sparse(a, b) else None
    return Case(name, call, (a, b), want, stored)


MATRIX_SHAPES = [((4, 6), (6, 6)), ((2, 6), (6, 1)), ((0, 6), (6, 6)), ((4, 0), (0, 6))]


def _product_operands(rng, device, shapes):
    for a_form, left, b_form, right in _pairs(shapes):
        dtype = rng.choice(DTYPES)
        yield _sample(rng, a_form, left, dtype, device), _sample(rng, b_form, right, dtype, device)


def product_cases(rng, device):
    for name, call, shapes in [
        ("mm", torch.mm, [*MATRIX_SHAPES, ((4, 6), (4, 6))]),
        ("sparse.mm", torch.sparse.mm, MATRIX_SHAPES),
        ("@", torch.matmul, MATRIX_SHAPES[:1] * 3),
        ("mv", torch.mv, [((4, 6), (6,))] * 3),
        ("bmm", torch.bmm, [((2, 4, 6), (2, 6, 6)), ((0, 4, 6), (0, 6, 6))]),
    ]:
        for a, b in _product_operands(rng, device, shapes):
            yield _product_case(name, call, a, b)


BATCH_SHAPES = [
    ((6,), (6,)),
    ((6,), (6, 6)),
    ((6,), (2, 6, 6)),
    ((2, 4, 6), (6,)),
    ((4, 6), (3, 6, 6)),
    ((3, 4, 6), (6, 6)),
    ((2, 1, 4, 6), (3, 6, 6)),
    ((2, 3, 2, 6), (2, 1, 6, 3)),
    ((2, 4, 6), (3, 6, 6)),
    ((), (6,)),
]


def batch_cases(rng, device):
    for a, b in _product_operands(rng, device, BATCH_SHAPES):
        yield _product_case("ops.spmm", ops.spmm, a, b)


def addmm_cases(rng, device):
    for call, shapes, addends in [
        (torch.addmm, MATRIX_SHAPES[:1] * 3, [(4, 6), (4, 6), (6,), (), (4, 1)]),
        (torch.sparse.addmm, MATRIX_SHAPES[:1] * 2, [(4, 6), (6,)]),
        (torch.addmv, [((4, 6), (6,))] * 2, [(4,), (1,)]),
    ]:
        for a, b in _product_operands(rng, device, shapes):
            shape, dtype = rng.choice(addends), a.dense.dtype
            form = rng.choice([DENSE, rng.choice([f for f in FORMS if f.holds(shape)])])
            c = _sample(rng, form, shape, dtype, device)
            choices = [0, 1, 1] if dtype is torch.bool else [0, 1, 1, 2]
            beta, alpha = rng.choice(choices), rng.choice(choices)
            want = (beta * wide(c.dense) + alpha * (wide(a.dense) @ wide(b.dense))).to(dtype)
            stored = c.stored | _matmul(a.stored, b.stored) if _is_sparse(a, b, c) else None

            def run(c, a, b, beta, alpha, call=call):
                return call(c, a, b, beta=beta, alpha=alpha)

            yield Case(call.__name__, run, (c, a, b, beta, alpha), want, stored)


def reduce_oracle(a, b, reduce):
    """Repeats count separately in a compressed matrix, and as their sum in a COO one."""
    if a.tensor.layout is COO:
        coords, values = a.stored.nonzero(), a.dense[a.stored]
    else:
        coords, values = entries(a.tensor)
    terms = values[:, None] * b.dense[coords[:, 1]]
    out = torch.zeros(a.dense.shape[0], b.dense.shape[1], dtype=b.dense.dtype)
    for row in coords[:, 0].unique():
        out[row] = getattr(torch, reduce)(wide(terms[coords[:, 0] == row]), 0).to(out.dtype)
    return out


def reduce_cases(rng, device):
    for form, dtype, reduce in itertools.product(FORMS, DTYPES, ["sum", "mean", "amax", "amin"]):
        if form.holds((4, 6)):
            a = sparse_sample(rng, form, (4, 6), dtype, device=device)
            b = dense_sample(rng, (6, 3), dtype, device=device)
            inexact = dtype.is_floating_point or dtype.is_complex
            refused = not inexact if reduce == "mean" else reduce != "sum" and dtype.is_complex
            want = None if refused else reduce_oracle(a, b, reduce)
            yield Case("reduce", rng.choice([torch.sparse.mm, ops.spmm]), (a, b, reduce), want)


def sddmm_cases(rng, device):
    for a in _singles(rng, device, [(4, 6), (2, 4, 6), (0, 6)]):
        *batch, rows, cols = a.dense.shape
        dtype, inner = rng.choice(DTYPES), rng.choice([0, 1, 5])
        x, y = (
            dense_sample(rng, (*rng.choice([(), batch, (3, 1)]), *shape), dtype, device=device)
            for shape in ((rows, inner), (inner, cols))
        )
        product = _matmul(x.dense, y.dense)
        stored = a.stored & torch.ones_like(product, dtype=torch.bool)
        yield Case("sddmm", ops.sddmm, (a, x, y), product * stored, stored)


FAMILIES = {
    family.__name__.removesuffix("_cases"): family
    for family in (
        add_cases,
        mul_cases,
        scalar_cases,
        unary_cases,
        product_cases,
        batch_cases,
        addmm_cases,
        reduce_cases,
        sddmm_cases,
    )
}
