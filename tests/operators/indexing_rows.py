"""The grid's rows for indexing, changes of shape, joining and copying.

These calls only move elements, so the same call on the mask of stored elements gives the structure.
"""

import torch
import torch.nn.functional as F

from torchsparsefix import sparse_mode

from ..support.samples import COO, DTYPES, FORMS, dense_sample, sparse_sample
from .cases import Case
from .spellings import ADAPTERS

aten, T = torch.ops.aten, torch.tensor
MATRIX, BATCH, VECTOR, EMPTY = (4, 6), (2, 4, 6), (5,), (0, 6)
SHAPES = [MATRIX, BATCH, VECTOR, EMPTY]


def _samples(rng, device, shapes, patterns=None):
    for form in FORMS:
        for shape in filter(form.holds, shapes):
            pattern = rng.choice(patterns) if patterns and form.layout is not COO else None
            yield sparse_sample(rng, form, shape, rng.choice(DTYPES), pattern, device=device)


def _sparse_dim(a):
    return a.tensor.dim() - a.tensor.dense_dim()


def _is_coo(a):
    return a.tensor.layout is COO


def moves(function, *choices, shapes=SHAPES, is_dense=None, is_stocks=None, patterns=None):
    """Each of the argument tuples that dense PyTorch takes. Stock keeps order and may share."""

    def cases(rng, device):
        for given in choices:
            for a in _samples(rng, device, shapes, patterns):
                try:
                    want = function(a.dense, *given)
                except (IndexError, RuntimeError):
                    continue
                stored = None if is_dense and is_dense(a, *given) else function(a.stored, *given)
                loose = bool(is_stocks and is_stocks(a))
                yield Case((a, *given), want, stored, is_canonical=not loose, may_share=loose)

    return [cases]


def _always(a, *given):
    return True


def _last(function):
    return lambda *given: function(*given)[-1]


def _takes_the_last_sparse_dim(a, dim, *index):
    return _sparse_dim(a) == 1 and dim % a.tensor.dim() == 0


def _picks_elements(a, indices):
    widths = [x.dim() if x is not None and x.dtype is torch.bool else 1 for x in indices]
    return all(x is not None for x in indices) and sum(widths) >= max(2, _sparse_dim(a))


def _nonzero(rng, device):
    return (Case((a,), a.dense.nonzero()) for a in _samples(rng, device, [*SHAPES, ()]))


def joins(function, *choices, shapes=SHAPES[:3]):
    def cases(rng, device):
        for given in choices:
            for a in _samples(rng, device, shapes):
                shape, dtype = tuple(a.dense.shape), rng.choice([a.dense.dtype, torch.float64])
                form = rng.choice([None, FORMS[0], *(x for x in FORMS if x.holds(shape))])
                b = dense_sample(rng, shape, dtype, device=device)
                b = sparse_sample(rng, form, shape, dtype, device=device) if form else b
                group = rng.sample([a, a, b], 3)
                try:
                    want = function([x.dense for x in group], *given)
                except (IndexError, RuntimeError):
                    continue
                stored = function([x.stored for x in group], *given)
                tensors = [x.tensor for x in group]
                is_canonical = any(x.layout is not COO for x in tensors)
                yield Case((tensors, *given), want, stored, is_canonical=is_canonical)

    return [cases]


def _copies(rng, device):
    for out in _samples(rng, device, SHAPES[:3] * 3):
        shape, dtype = tuple(out.dense.shape), out.dense.dtype
        forms = [x for x in FORMS if x.holds(shape) and x.dense_dim == out.tensor.dense_dim()]
        source = sparse_sample(rng, rng.choice(forms), shape, dtype, "sorted", [], device)
        if len(shape) < 3 or _is_coo(out):  # a conversion pads the batches
            yield Case((out, source), source.dense, source.stored, may_share=True)
        yield Case((dense_sample(rng, shape, dtype, [], device), source), source.dense)


def _einsums(rng, device):
    equations = "ij,jk->ik ij,kj bij,jk->kbi bij,bkj->bik ij,ij->ij ij,ij->i ij,j->ji ij,jk->i"
    for equation in equations.split():
        terms = equation.partition("->")[0].split(",")
        left, right = ([{"b": 2, "i": 4, "j": 6, "k": 6}[x] for x in term] for term in terms)
        for form in (x for x in FORMS if x.holds(left)):
            a = sparse_sample(rng, form, tuple(left), torch.float64, device=device)
            b = dense_sample(rng, tuple(right), torch.float64, device=device)
            stored = None
            if equation in ("ij,ij->ij", "ij,j->ji"):
                stored = torch.einsum(equation, a.stored.double(), b.stored.double()) > 0
            yield Case((equation, a, b), torch.einsum(equation, a.dense, b.dense), stored)


def _index_select(a, dim, index):
    return a.index_select(dim, index)


_ROWS, _MASK = T([3, 0, 3, -1]), T([True, False, True, True])
_SORTED = ["empty", "single", "sorted", "full"]  # stock flags a selected row, sorted or not
_KEYS = [
    (slice(1, None), slice(None, None, 2)),
    (..., [5, 0, 5]),
    (None, slice(-3, 9)),
    (_MASK, ...),
    (slice(None), slice(0, 0)),
]

INDEXING_ROWS = {
    "slice": moves(aten.slice, (0, 1, 3), (1, -5, None, 2), (-1, 2, 2), (0, -9, 9, 3)),
    "alias": moves(aten.alias, ()),
    "narrow": moves(torch.narrow, (0, 1, 2), (-1, -4, 4)),
    "select": moves(
        torch.select,
        *[(0, 1), (1, -1), (2, 3)],
        is_dense=_takes_the_last_sparse_dim,
        is_stocks=_always,
        patterns=_SORTED,
    ),
    "unbind": moves(
        _last(torch.unbind),
        *[(0,), (-1,)],
        is_dense=_takes_the_last_sparse_dim,
        is_stocks=_always,
        patterns=_SORTED,
    ),
    "split": moves(_last(torch.split), ([1, 3], 0), ([2, 0, 4], -1), ([1, 1], 0)),
    "chunk": moves(_last(torch.chunk), (2, 0), (4, -1)),
    "triu": moves(torch.triu, (), (2,), (-1,)),
    "tril": moves(torch.tril, (), (2,), (-1,)),
    "diagonal": moves(torch.diagonal, (), (2,), (-1, -1, 0), (9,), is_dense=_always),
    "nonzero": [_nonzero],
    "index": moves(
        aten.index,
        *[([x],) for x in (_ROWS, _MASK, _ROWS[:0], _ROWS.view(2, 2), T(1))],
        *[([None, _ROWS.int()],), ([T([1, 0]), T([[3], [-1]])],), ([T([1, 0]), None, T([5, 5])],)],
        *[([None, _ROWS, _ROWS],), ([torch.arange(24).view(4, 6) % 5 == 0],)],
        is_dense=_picks_elements,
    ),
    "index_select": moves(_index_select, (0, T([1, 0, 1])), (-1, T([4, 2])), is_stocks=_is_coo),
    "getitem": moves(torch.Tensor.__getitem__, *[(key,) for key in _KEYS], shapes=SHAPES[:2]),
    "permute": moves(
        torch.permute, ([1, 0],), ([2, 1, 0],), ([2, 0, 1],), ([1, 0, 2],), is_stocks=_always
    ),
    "transpose": moves(torch.transpose, (0, 1), (-1, 0), (1, 2), is_stocks=_always),
    "t": moves(torch.t, (), shapes=[MATRIX, VECTOR, EMPTY], is_stocks=_always),
    "reversed_dims": moves(lambda a: a.T, (), shapes=[MATRIX, EMPTY], is_stocks=_always),
    "matrix_transpose": moves(lambda a: a.mT, (), shapes=SHAPES[:2], is_stocks=_always),
    "unsqueeze": moves(torch.unsqueeze, (0,), (1,), (-1,), is_stocks=_is_coo),
    "squeeze": moves(
        torch.squeeze, (), (0,), ([0, -1],), shapes=[(1, 4, 6), (4, 1), (1, 6, 1), MATRIX]
    ),
    "expand": moves(
        torch.Tensor.expand, ([2, -1, 6],), ([4, 6],), ([0, 4, 6],), shapes=[(1, 6), (4, 1), MATRIX]
    ),
    "flip": moves(torch.flip, ([0],), ([-1, 0],), ([1],)),
    "constant_pad": moves(torch.constant_pad_nd, ([1, 2],), ([-1, 1, 2, -2],), ([0, 0, 2, 0],)),
    "pad": moves(F.pad, ([2, 4],), ([0, -3, 1, 1],)),
    "reshape": moves(
        torch.reshape, ([-1],), ([3, -1, 2],), ([2, -1, 6],), shapes=[MATRIX, (4, 2, 6), EMPTY]
    ),
    "flatten": moves(torch.flatten, (), (0, 1), shapes=SHAPES[:2]),
    "contiguous": moves(torch.Tensor.contiguous, (), is_stocks=_always),
    "cat": joins(torch.cat, (), (1,), (-1,)),
    "stack": joins(torch.stack, (), (1,), (-1,)),
    "block_diag": joins(aten.block_diag, (), (), shapes=[MATRIX, VECTOR]),
    "copy": [_copies],
    "einsum": [_einsums],
}


def _takes_anything(spelling):
    return spelling._replace(accepts=lambda args, options: True)


def _last_piece(spelling):
    return spelling._replace(call=_last(spelling.call))


def _property(name):
    return lambda spelling: spelling._replace(call=sparse_mode()(lambda a: getattr(a, name)))


def _spread(spelling):
    if spelling.kind != "mode":
        return spelling
    return _takes_anything(spelling)._replace(call=lambda tensors: spelling.call(*tensors))


def _by_type_of_dim(spelling):
    def accepts(args, options):
        is_list = isinstance(args[-1], list)
        return spelling.accepts(args, options) and is_list == spelling.name.endswith("dims")

    return spelling._replace(accepts=accepts) if spelling.kind == "plain" else spelling


ADAPTERS.update(
    dict.fromkeys(["cat", "stack", "einsum"], _takes_anything),
    **dict.fromkeys(["unbind", "split", "chunk"], _last_piece),
    reversed_dims=_property("T"),
    matrix_transpose=_property("mT"),
    block_diag=_spread,
    squeeze=_by_type_of_dim,
)
