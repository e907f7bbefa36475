"""Operands for the conformance grid, and what dense PyTorch says of each.

Pairs of forms and shapes are enumerated. Dtype, pattern and storage are drawn from a seed for each.
"""

import itertools
import re
from typing import NamedTuple

import torch

from ..support.samples import (
    COO,
    DTYPES,
    FORMS,
    Sample,
    arrays,
    dense_sample,
    entries,
    sparse_sample,
    wide,
)

DENSE = None  # the form of a dense operand


class Case(NamedTuple):
    operands: tuple
    want: torch.Tensor | str  # or the message of a refusal, as a regular expression
    stored: torch.Tensor | None = None  # None if the result is dense
    options: dict = {}
    kept: Sample | None = None  # the operand whose entries a plain spelling keeps in their order
    is_canonical: bool = True  # otherwise
    is_exact: bool = True
    may_share: bool = False

    @property
    def arguments(self):
        return [x.tensor if isinstance(x, Sample) else x for x in self.operands]

    def __str__(self):
        operands = (x.description if isinstance(x, Sample) else repr(x) for x in self.operands)
        return f"({'; '.join(operands)}; {self.options})"


def _sample(rng, form, shape, dtype, device):
    if form is DENSE:
        return dense_sample(rng, shape, dtype, device=device)
    return sparse_sample(rng, form, shape, dtype, device=device)


def _pairs(shapes):
    for (left, right), a, b in itertools.product(shapes, [*FORMS, DENSE], [*FORMS, DENSE]):
        if (a or b) and (a is DENSE or a.holds(left)) and (b is DENSE or b.holds(right)):
            yield a, left, b, right


# How our messages read where dense PyTorch's differ.
_REWORDED = {
    "must match the size": "do not broadcast",
    "cannot be multiplied|size mismatch|Expected size for first two": "cannot be multiplied",
    "Subtraction": "Subtraction, the `-` operator, with a bool",
}


def _dense_result(function, *args, **options):
    try:
        return function(*args, **options)
    except RuntimeError as error:
        ours = (text for theirs, text in _REWORDED.items() if re.search(theirs, str(error)))
        return next(ours, re.escape(str(error)[:40]))


def _dense(operand):
    return operand.dense if isinstance(operand, Sample) else operand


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


def singles(rng, device, shapes, forms=FORMS, dtypes=DTYPES):
    for form, shape, dtype in itertools.product(forms, shapes, dtypes):
        if form.holds(shape):
            yield sparse_sample(rng, form, shape, dtype, device=device)


def _with_numbers(rng, device):
    for a in singles(rng, device, [(4, 6), (2, 4, 6), ()]):
        number = rng.choice([3, -0.5, True, 0, 2j])
        if torch.result_type(a.dense, number) in DTYPES:
            yield a, number


def _dense_sum(function, a, b, alpha):
    """Halves round once, which dense does only for some elements."""
    want = _dense_result(function, a, b, alpha=alpha)
    if isinstance(want, str):  # the shapes and the dtypes may both be at fault
        flat = (x.new_zeros([1] * x.dim()) if isinstance(x, torch.Tensor) else x for x in (a, b))
        second = _dense_result(function, *flat, alpha=alpha)
        return f"{want}|{second}" if isinstance(second, str) else want
    if want.dtype in (torch.float16, torch.bfloat16) and isinstance(b, torch.Tensor):
        exact = function(a.to(want.dtype).double(), b.to(want.dtype).double(), alpha=alpha)
        return exact.to(want.dtype)
    return want


def _is_empty(sample):
    return sample.tensor._nnz() == 0


def sums(function):
    def cases(rng, device):
        for a, b in _elementwise_operands(rng, device):
            alpha = rng.choice([1, 1, 1, 1, 2, -1, 0.5, True, 1j])
            want = _dense_sum(function, a.dense, b.dense, alpha)
            options = {} if alpha == 1 and alpha is not True else {"alpha": alpha}
            if isinstance(want, str) or not _is_sparse(a, b):
                yield Case((a, b), want, None, options)
                continue
            first, second = (b, a) if function is torch.rsub else (a, b)
            kept = first if _is_empty(second) else second if _is_empty(first) else None
            loose = all(x.tensor.layout is COO and not x.tensor.is_coalesced() for x in (a, b))
            yield Case((a, b), want, a.stored | b.stored, options, kept, not loose)
        for a, number in _with_numbers(rng, device):
            yield Case((a, number), _dense_sum(function, a.dense, number, 1))

    return cases


def elementwise_products(rng, device):
    for a, b in _elementwise_operands(rng, device):
        want = _dense_result(torch.mul, a.dense, b.dense)
        if isinstance(want, str):
            yield Case((a, b), want)
            continue
        scaled = [
            x
            for x, factor in ((a, b), (b, a))
            if _is_sparse(x)
            and x.dense.shape == want.shape
            and (not _is_sparse(factor) or factor.dense.dim() == 0 < want.dim())
        ]
        yield Case((a, b), want, a.stored & b.stored, kept=next(iter(scaled), None))
    for a, number in _with_numbers(rng, device):
        yield Case(rng.choice([(a, number), (number, a)]), a.dense * number, a.stored, kept=a)


SINGLE_SHAPES = [(4, 6), (2, 4, 6), (2, 2, 2, 6), (5,), (), (0, 6), (2, 0, 6)]


def dense_forms(rng, device):
    return (Case((a,), a.dense) for a in singles(rng, device, SINGLE_SHAPES))


def coalesced_forms(forms=FORMS):
    def cases(rng, device):
        for a in singles(rng, device, SINGLE_SHAPES, forms):
            # The method hands back a tensor that is canonical already, with whatever strides.
            is_packed = a.tensor.layout is COO or "strided" not in a.description
            yield Case((a,), a.dense, a.stored, is_canonical=is_packed, may_share=True)

    return cases


def nonzero_entries(rng, device):
    return (Case((a,), a.dense, a.dense != 0) for a in singles(rng, device, SINGLE_SHAPES))


def unary(function, *arguments):
    """A function that keeps zero at zero. Each case takes one of the tuples of `arguments`."""

    def cases(rng, device):
        for a in singles(rng, device, SINGLE_SHAPES):
            given = rng.choice(arguments or [()])
            want = _dense_result(function, a.dense, *given)
            if not isinstance(want, str) and function(a.dense.new_zeros(1), *given).any():
                want = "would change a sparse tensor's zeros"
            if isinstance(want, str) or want.dtype is a.dense.dtype:
                yield Case((a, *given), want, a.stored, kept=a)

    cases.function = function
    return cases


def conversions(*targets, arguments=lambda a, target: (), options=lambda target: {}):
    def cases(rng, device):
        for a in singles(rng, device, [(6, 6), (6, 6, 6)]):
            target = rng.choice(targets)
            fits = target._replace(dense_dim=a.tensor.dense_dim()).holds(a.dense.shape)
            if fits and target.layout is not a.tensor.layout:
                # As in stock, COO keeps the order, and strided arrays are shared as they are.
                is_canonical = target.layout is not COO and "strided" not in a.description
                operands = (a, *arguments(a, target))
                yield Case(
                    operands, a.dense, a.stored, options(target), None, is_canonical, True, True
                )

    return cases


def _dense_part(array):
    return Sample(array, array, None, f"array {tuple(array.shape)} {array.dtype}")


def constructions(forms):
    def cases(rng, device):
        for a in singles(rng, device, [(4, 6), (2, 4, 6)], forms, DTYPES[6:]):
            *indices, values = (array.resolve_conj().resolve_neg() for array in arrays(a.tensor))
            operands = (
                *map(_dense_part, indices),
                _dense_part(values.requires_grad_()),
                a.dense.shape,
            )
            options = {"dtype": values.dtype, "layout": a.tensor.layout, "device": values.device}
            yield Case(operands, a.dense, a.stored, options, a, may_share=True)
            if a.tensor.numel() and a.stored[(-1,) * a.stored.dim()]:  # the shape can be inferred
                yield Case(operands[:-1], a.dense, a.stored, options, a, may_share=True)

    return cases


def embedding_gradients(rng, device):
    for shape, dtype, padding in itertools.product(
        [(5,), (2, 3), (1,), (0,)], DTYPES[6:10], [-1, 1]
    ):
        ids = dense_sample(rng, shape, torch.int64, [], device).tensor.abs()
        grad = dense_sample(rng, (*shape, 3), dtype, device=device)
        counted = (ids != padding).cpu().flatten()
        rows, terms = ids.cpu().flatten()[counted], grad.dense.reshape(-1, 3)[counted]
        want = torch.zeros(4, 3, dtype=dtype).index_add_(0, rows, terms)
        stored = torch.zeros(4, 3, dtype=torch.bool).index_fill_(0, rows, True)
        operands = (grad, _dense_part(ids), 4, padding, False)
        yield Case(operands, want, stored, is_canonical=False, may_share=True)


def _matmul(a, b):
    return (wide(a) @ wide(b)).to(a.dtype)


MATRIX_SHAPES = [((4, 6), (6, 6)), ((2, 6), (6, 1)), ((0, 6), (6, 6)), ((4, 0), (0, 6))]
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


def _product_operands(rng, device, shapes):
    for a_form, left, b_form, right in _pairs(shapes):
        dtype = rng.choice(DTYPES)
        yield _sample(rng, a_form, left, dtype, device), _sample(rng, b_form, right, dtype, device)


def products(shapes, *, swap=False, only=None):
    def cases(rng, device):
        for a, b in _product_operands(rng, device, shapes):
            if only is None or a.tensor.layout is b.tensor.layout is only:
                want = _dense_result(_matmul, a.dense, b.dense)
                if isinstance(want, str) and a.dense.dim() == b.dense.dim() == 3:
                    want += "|do not broadcast"
                is_sparse = not isinstance(want, str) and _is_sparse(a, b)
                stored = _matmul(a.stored, b.stored) if is_sparse else None
                yield Case((b, a) if swap else (a, b), want, stored)

    return cases


def _added(c, a, b, b_dense, b_stored, beta=1, alpha=1):
    want = beta * wide(c.dense) + alpha * (wide(a.dense) @ wide(b_dense))
    stored = c.stored | _matmul(a.stored, b_stored) if _is_sparse(a, b, c) else None
    return want.to(a.dense.dtype), stored


def _addend(rng, shapes, dtype, device):
    shape = rng.choice(shapes)
    form = rng.choice([DENSE, rng.choice([f for f in FORMS if f.holds(shape)])])
    return _sample(rng, form, shape, dtype, device)


def added_products(shapes, addends):
    def cases(rng, device):
        for a, b in _product_operands(rng, device, shapes):
            c = _addend(rng, addends, a.dense.dtype, device)
            choices = [0, 1, 1] if a.dense.dtype is torch.bool else [0, 1, 1, 2]
            options = {"beta": rng.choice(choices), "alpha": rng.choice(choices)}
            yield Case((c, a, b), *_added(c, a, b, b.dense, b.stored, **options), options)

    return cases


def linear_layers(rng, device):
    for x, weight in _product_operands(rng, device, [((4, 6), (2, 6)), ((2, 4, 6), (6, 6))]):
        bias = dense_sample(rng, weight.dense.shape[:1], x.dense.dtype, device=device)
        yield Case((x, weight, bias), *_added(bias, x, weight, weight.dense.T, weight.stored.T))
        stored = _matmul(x.stored, weight.stored.T) if _is_sparse(x, weight) else None
        yield Case((x, weight), _matmul(x.dense, weight.dense.T), stored)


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


def reductions(rng, device):
    for form, dtype, reduce in itertools.product(FORMS, DTYPES, ["sum", "mean", "amax", "amin"]):
        if form.holds((4, 6)):
            a = sparse_sample(rng, form, (4, 6), dtype, device=device)
            b = dense_sample(rng, (6, 3), dtype, device=device)
            if reduce == "mean" and not (dtype.is_floating_point or dtype.is_complex):
                want = "needs a floating-point or complex dtype"
            elif reduce in ("amax", "amin") and dtype.is_complex:
                want = "needs an order"
            else:
                want = reduce_oracle(a, b, reduce)
            yield Case((a, b, reduce), want, is_exact=reduce != "mean")


def sampled_products(rng, device):
    for a in singles(rng, device, [(4, 6), (2, 4, 6), (0, 6)]):
        *batch, rows, cols = a.dense.shape
        dtype, inner = rng.choice(DTYPES), rng.choice([0, 1, 5])
        x, y = (
            dense_sample(rng, (*rng.choice([(), batch, (3, 1)]), *shape), dtype, device=device)
            for shape in ((rows, inner), (inner, cols))
        )
        product = _matmul(x.dense, y.dense)
        stored = a.stored & torch.ones_like(product, dtype=torch.bool)
        yield Case((a, x, y), product * stored, stored)
