"""The grid's rows for reductions, elementwise functions, comparisons and attention."""

import functools
import itertools

import torch
import torch.nn.functional as F

from ..support.samples import (
    COO,
    CSR,
    DTYPES,
    FLOATS,
    FORMS,
    Sample,
    dense_sample,
    sparse_sample,
)
from .cases import Case

MOVES_ZEROS = "would change a sparse tensor's zeros"
SHAPES = [(4, 6), (2, 4, 6), (5,), (), (0, 6)]
_REAL = [x for x in DTYPES if not x.is_complex]
_INEXACT = DTYPES[6:]


def _dense(operand):
    return operand.dense if isinstance(operand, Sample) else operand


def _is_sparse(operand):
    return isinstance(operand, Sample) and operand.tensor.layout is not torch.strided


def _is_vector(shape):
    return sum(size > 1 for size in shape) <= 1


def singles(rng, device, shapes=SHAPES, dtypes=DTYPES, rounds=1, pattern=None):
    for form, shape, _ in itertools.product(FORMS, shapes, range(rounds)):
        if form.holds(shape):
            yield sparse_sample(rng, form, shape, rng.choice(dtypes), pattern, device=device)


def _attempt(function, *operands, **options):
    """The dense result, or None where dense PyTorch refuses."""
    try:
        return function(*map(_dense, operands), **options)
    except (RuntimeError, IndexError):
        return None


def _pointwise_case(function, operands, options=None, inert=(), intersect=False):
    """Sparse on the operands' patterns if zeros stay, else dense if that is small, or refused."""
    options = options or {}
    want = _attempt(function, *operands, **options)
    if want is None:
        return None
    whole = [
        slot
        for slot, x in enumerate(operands)
        if isinstance(x, Sample) and not _is_sparse(x) and x.dense.shape == want.shape
    ]
    zeros = [torch.zeros_like(x.dense) if _is_sparse(x) else _dense(x) for x in operands]
    if {*whole} - {*inert}:
        return Case(operands, want, None, options, is_exact=False)
    if function(*zeros, **options).any():
        is_small = whole or _is_vector(want.shape)
        return Case(operands, want if is_small else MOVES_ZEROS, None, options, is_exact=False)
    patterns = [x.stored for x in operands if _is_sparse(x)]
    stored = functools.reduce(torch.logical_and if intersect else torch.logical_or, patterns)
    kept = next(filter(_is_sparse, operands)) if len(patterns) == 1 else None
    return Case(operands, want, stored, options, kept, is_exact=False)


def _is_checkable(case):
    """The grid compares no NaN, and refuses an in-place call in its own words."""
    return case is not None and (isinstance(case.want, str) or not case.want.isnan().any())


def _with_row_or_column(rng, device, a, dtype):
    shape = rng.choice([(6,), (4, 1), (), (4, 6)])
    return dense_sample(rng, shape, dtype, device=device)


def _with_sparse(rng, device, a, dtype):
    return sparse_sample(rng, rng.choice(FORMS[:6]), (4, 6), dtype, device=device)


def _pairs(rng, device, dtypes, rounds=3):
    """A matrix with a dense operand or a sparse one. Blocks would add positions to a union."""
    for form, other, _ in itertools.product(
        FORMS[:6], [_with_row_or_column, _with_sparse], range(rounds)
    ):
        dtype = rng.choice(dtypes)
        a = sparse_sample(rng, form, (4, 6), dtype, device=device)
        yield a, other(rng, device, a, dtype)


def unary(name, *arguments, dtypes=DTYPES, options=({},), bounds=0, rounds=2):
    function = getattr(torch, name, None) or getattr(F, name)

    def cases(rng, device):
        shapes = [(4, 6), (2, 4, 6), (5,), (1, 6), (0, 6)]
        for a in singles(rng, device, shapes, dtypes, rounds):
            operands = (a, *rng.choice(arguments or [()]))
            case = _pointwise_case(function, operands, rng.choice(options))
            if _is_checkable(case) and a.dense.numel():
                yield case
        for a, _ in _pairs(rng, device, FLOATS, 2) if bounds else ():
            bound = dense_sample(rng, (6,), a.dense.dtype, [], device)
            bound = Sample(*(x.abs() * bounds + (name == "pow") for x in bound[:2]), *bound[2:])
            yield _pointwise_case(function, (a, bound))

    return cases


def binary(function, dtypes, numbers=(), rounds=3, **how):
    def cases(rng, device):
        found = [_pointwise_case(function, x, **how) for x in _pairs(rng, device, dtypes, rounds)]
        for a in singles(rng, device, SHAPES[:3], dtypes, 2) if numbers else ():
            found.append(_pointwise_case(function, (a, rng.choice(numbers))))
        return filter(_is_checkable, found)

    return cases


def ternary(function, arrange, inert, dtypes=FLOATS[2:]):
    def cases(rng, device):
        for a, b in _pairs(rng, device, dtypes, 4):
            form = rng.choice([None, *FORMS[:3]])
            if form is None:
                mask = dense_sample(rng, (4, 6), torch.bool, device=device)
            else:
                mask = sparse_sample(rng, form, (4, 6), torch.bool, device=device)
            draw = functools.partial(dense_sample, rng, dtype=a.dense.dtype, device=device)
            operands = arrange(rng, a, b, mask, draw)
            case = _pointwise_case(function, operands, inert=inert(*operands))
            if _is_checkable(case):
                yield case

    return cases


def divisions(function, modes):
    def cases(rng, device):
        pairs = list(_pairs(rng, device, DTYPES[1:], 12))
        pairs += [(a, rng.choice([2, 0.5])) for a in singles(rng, device, rounds=2)]
        for a, b in pairs:
            options = rng.choice(modes)
            divisor = _dense(b)
            if isinstance(b, Sample):  # a zero is harmless where nothing is stored
                if _is_sparse(b):
                    b = sparse_sample(rng, FORMS[0], (4, 6), b.dense.dtype, "full", [], device)
                    b.tensor._values().masked_fill_(b.tensor._values() == 0, 2)
                    b.dense.masked_fill_(b.dense == 0, 2)
                if ((b.dense == 0) & a.stored).any():
                    continue
                divisor = b.dense.masked_fill(b.dense == 0, 1)
            want = _attempt(function, a, divisor, **options)
            if want is not None and want.dtype not in FLOATS[:2]:
                yield Case((a, b), want, a.stored, options, a, is_exact=False)

    return cases


def reduction(function, *, before=(), single=False, keepdim=True, dtypes=DTYPES, whole=True):
    """`single` takes one dimension alone. `before` has choices for an argument ahead of `dim`."""

    def cases(rng, device):
        for a in singles(rng, device, SHAPES[:3], dtypes, rounds=3):
            dims = a.dense.dim()
            chosen = rng.sample(range(-dims, 0), 1 if single else rng.randint(1, dims))
            is_one = single or (len(chosen) == 1 and function in (torch.any, torch.all))
            given = [chosen[0] if is_one else chosen, *[rng.random() < 0.5] * keepdim]
            if whole and rng.random() < 0.25:
                chosen, given = range(dims), []
            operands = (a, *([rng.choice(before)] if before else []), *given)
            want = _attempt(function, *operands)
            if want is None:
                continue
            sparse_dim = dims - a.tensor.dense_dim()
            left = len({*range(sparse_dim)} - {d % dims for d in chosen})
            keeps = bool(given[1:] and given[1])
            is_sum = function in (torch.sum, _sum_like_sparse)
            is_sparse = left > (0 if is_sum and a.tensor.layout is COO else 1) or (
                is_sum and a.tensor.layout is CSR and keeps and sparse_dim == dims == 2
            )
            stored = a.stored.any(list(chosen), keepdim=keeps) if is_sparse else None
            yield Case(operands, want, stored, is_canonical=not is_sum, is_exact=False)

    return cases


def _sum_like_sparse(a, *dims):
    return a.sum(*dims)


def _sparse_sums(rng, device):
    for case in reduction(_sum_like_sparse, keepdim=False, dtypes=FLOATS[2:])(rng, device):
        yield case
        yield case._replace(want=case.want.double(), options={"dtype": torch.float64})


def _with_dtype(cases):
    def both(rng, device):
        for case in cases(rng, device):
            yield case
            if case.want.dtype is torch.float32 and not case.operands[0].dense.is_complex():
                yield case._replace(want=case.want.double(), options={"dtype": torch.float64})

    return both


def _extremes(function):
    def cases(rng, device):
        return (Case((a,), function(a.dense)) for a in singles(rng, device, SHAPES[:4], _REAL))

    return cases


def _traces(rng, device):
    for a in singles(rng, device, [(4, 6)], [torch.int8, torch.int64, *_INEXACT[2:]], 3):
        yield Case((a,), a.dense.trace())


def _casts(rng, device):
    for a in singles(rng, device, dtypes=_REAL, rounds=3):
        dtype = rng.choice(DTYPES)
        is_signed = a.dense.is_floating_point() and dtype is torch.uint8
        if not is_signed and not (a.dense.dtype in DTYPES[4:6] and "neg" in a.description):
            yield Case((a,), a.dense.to(dtype), a.stored, {"dtype": dtype}, a, is_exact=False)


def _normalised(rng, device):
    for a in singles(rng, device, SHAPES[:2], FLOATS[2:], 2):
        p, dim = rng.choice([1.0, 2.0]), rng.choice([0, -1])
        want = F.normalize(a.dense, p, dim)
        yield Case((a, p, dim), want, a.stored, kept=a, is_exact=False)


def _undropped(rng, device):
    for a in singles(rng, device, dtypes=FLOATS):
        yield Case((a, 1.0, True), a.dense * 0, a.stored, kept=a)


def softmaxes(function):
    def cases(rng, device):
        for a in singles(rng, device, SHAPES[:3], FLOATS[2:], 3):
            dim = rng.randrange(-a.dense.dim(), a.dense.dim())
            want = function(a.dense.masked_fill(~a.stored, -torch.inf), dim).where(a.stored, 0)
            if a.dense.dim() < 3 or "repeated" not in a.description:
                yield Case((a, dim, False), want, a.stored, kept=a, is_exact=False)

    return cases


def _sampled_sums(rng, device):
    for pattern in ("empty", "sorted", "unsorted"):
        for a in singles(rng, device, SHAPES[:2], DTYPES[3:], pattern=pattern):
            x, y = (
                dense_sample(rng, (*a.dense.shape[:-2], *shape), a.dense.dtype, device=device)
                for shape in ((4, 2), (2, 6))
            )
            options = {"beta": rng.choice([0, 1, 2]), "alpha": rng.choice([1, 2])}
            want = (options["beta"] * a.dense + options["alpha"] * (x.dense @ y.dense)) * a.stored
            yield Case((a, x, y), want, a.stored, options, a)


def _masked(rng, device):
    for mask in singles(rng, device, SHAPES[:2], rounds=2):
        if mask.tensor.layout is not COO or "repeated" not in mask.description:
            x = dense_sample(rng, mask.dense.shape, rng.choice(DTYPES), device=device)
            yield Case((x, mask), x.dense * mask.stored, mask.stored, is_canonical=False)


def _fills(rng, a, b, mask, draw):
    return a, mask, rng.choice([0, 0, 5, *[draw(())] * 3 * _is_sparse(mask)])


def _verdicts(function):
    def cases(rng, device):
        for a, b in _pairs(rng, device, FLOATS):
            for other in (b, Sample(a.dense.to(device), a.dense, a.stored, "its dense form"), a):
                yield Case((a, other), torch.tensor(function(a.dense, other.dense)))

    return cases


def _with_positions(function):
    def cases(rng, device):
        yield from _extremes(function)(rng, device)
        yield from reduction(lambda *x: function(*x)[0], single=True, whole=False)(rng, device)

    return cases


def _logarithms(rng, device):
    for case in binary(torch.xlogy, _REAL)(rng, device):
        if isinstance(case.want, str) or not case.want.isnan().any():
            yield case._replace(is_exact=False)


_UNARY = (
    "ceil deg2rad erf expm1 floor isinf isnan isneginf isposinf nan_to_num neg rad2deg sgn "
    "sign signbit sin sinh square tan tanh trunc exp cos cosh sigmoid logical_not"
)
_REAL_UNARY = "angle asinh atan log log2 log10 rsqrt reciprocal"
# Most samples have an element outside the domain of these.
_PARTIAL = "asin atanh erfinv log1p sqrt"
_ACTIVATIONS = "celu elu gelu hardshrink hardswish leaky_relu mish relu6 selu silu softshrink"
_MODES = [{}, {}, {"rounding_mode": "floor"}, {"rounding_mode": "trunc"}]
_ORDERS = [0, 1, 2, 3, -1, torch.inf, -torch.inf]

ROWS = {
    **{name: [unary(name)] for name in _UNARY.split()},
    # On a branch cut, the sign of a zero decides. `abs_` refuses complex numbers.
    **{name: [unary(name, dtypes=_REAL)] for name in _REAL_UNARY.split()},
    "abs": [unary("abs", dtypes=_REAL, rounds=3)],
    **{name: [unary(name, dtypes=_REAL, rounds=8)] for name in _PARTIAL.split()},
    **{name: [unary(name, dtypes=FLOATS)] for name in _ACTIVATIONS.split()},
    "frac": [unary("frac", dtypes=FLOATS)],
    "bitwise_not": [unary("bitwise_not", dtypes=DTYPES[:6])],
    "round": [unary("round", dtypes=FLOATS, options=[{}, {"decimals": -1}], rounds=3)],
    "hardtanh": [unary("hardtanh", (-1, 2), (1, 2), dtypes=FLOATS)],
    "clamp": [unary("clamp", (-1,), (0, 2), (1,), dtypes=DTYPES[2:10], bounds=-1)],
    "clamp_min": [unary("clamp_min", (-1,), (0,), (1,), dtypes=DTYPES[2:10], bounds=-1)],
    "clamp_max": [unary("clamp_max", (2,), (0,), (-1,), dtypes=DTYPES[2:10], bounds=1)],
    "pow": [unary("pow", (2,), (3,), (0,), dtypes=DTYPES[1:], bounds=1)],
    "cast": [_casts],
    "dropout": [_undropped],
    **{
        x: [binary(getattr(torch, x), _REAL, [0, 1, -1], 6)]
        for x in ["gt", "ge", "lt", "le", "eq", "ne"]
    },
    **{
        f"{kind}_{word}": [
            binary(
                getattr(torch, f"{kind}_{word}"),
                DTYPES if kind == "logical" else DTYPES[:6],
                [False, True] * (kind == "bitwise"),
                **({"inert": (0, 1), "intersect": True} if word == "and" else {}),
            )
        ]
        for kind in ("logical", "bitwise")
        for word in ("and", "or", "xor")
    },
    "maximum": [binary(torch.maximum, _REAL)],
    "minimum": [binary(torch.minimum, _REAL)],
    "xlogy": [_logarithms],
    "div": [divisions(torch.div, _MODES)],
    "true_divide": [divisions(torch.div, [{}])],
    "floor_divide": [divisions(torch.floor_divide, [{}])],
    "addcmul": [ternary(torch.addcmul, lambda _, a, b, *rest: (a, a, b), lambda *_: (1, 2))],
    "lerp": [
        ternary(
            torch.lerp,
            lambda rng, a, b, _, draw: (a, b, rng.choice([0.25, draw((6,))])),
            lambda *_: (2,),
        )
    ],
    "where": [
        ternary(
            torch.where,
            lambda _, a, b, mask, draw: (mask, b, a) if _is_sparse(mask) else (mask, a, a),
            lambda mask, *_: (1,) if _is_sparse(mask) else (0,),
        )
    ],
    "masked_fill": [ternary(torch.masked_fill, _fills, lambda *_: (1,))],
    "normalize": [_normalised],
    "sum": [reduction(torch.sum)],
    "sparse_sum": [_sparse_sums],
    "mean": [reduction(torch.mean, dtypes=_INEXACT)],
    "amax": [reduction(torch.amax)],
    "amin": [reduction(torch.amin)],
    "argmax": [reduction(torch.argmax, single=True)],
    "argmin": [reduction(torch.argmin, single=True)],
    "any": [reduction(torch.any)],
    "all": [reduction(torch.all)],
    "count_nonzero": [reduction(torch.count_nonzero, keepdim=False)],
    "vector_norm": [reduction(torch.linalg.vector_norm, before=_ORDERS, dtypes=_INEXACT)],
    "norm": [
        _with_dtype(reduction(torch.norm, before=[1, 2], dtypes=_INEXACT[2:], whole=False)),
    ],
    "trace": [_traces],
    "softmax": [softmaxes(torch.softmax)],
    "log_softmax": [softmaxes(torch.log_softmax)],
    "sampled_addmm": [_sampled_sums],
    "sparse_mask": [_masked],
    "equal": [_verdicts(torch.equal)],
    "allclose": [_verdicts(torch.allclose)],
    "native_dropout": [_undropped],
    "max": [_with_positions(torch.max)],
    "min": [_with_positions(torch.min)],
}
