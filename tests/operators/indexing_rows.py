"""The grid's rows for indexing, changes of shape, joining and copying.

These calls only move elements, so the same call on the mask of stored elements gives the structure.
"""

import math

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


def _picked(rng, device):
    for a in _samples(rng, device, SHAPES[:3] * 2):
        dim = rng.randrange(-a.dense.dim(), a.dense.dim())
        shape = [rng.randint(1, size) for size in a.dense.shape]
        shape[dim] = 7
        numbers = [rng.randrange(a.dense.shape[dim]) for _ in range(math.prod(shape))]
        index = T(numbers).view(shape)
        yield Case((a, dim, index.to(device)), a.dense.gather(dim, index))


def _best(rng, device):
    for a in _samples(rng, device, SHAPES[:3] * 3):
        dim = rng.randrange(-a.dense.dim(), a.dense.dim())
        given = rng.randint(0, a.dense.shape[dim]), dim, rng.random() < 0.5
        if a.dense.dtype is not torch.bool and not a.dense.is_complex():
            yield Case((a, *given), a.dense.topk(*given).values)


def _krons(rng, device):
    for a in _samples(rng, device, SHAPES):
        shape, dtype = rng.choice([(2, 2), (3,)]), rng.choice([a.dense.dtype, torch.float64])
        b = sparse_sample(rng, FORMS[0], shape, dtype, device=device)
        b = dense_sample(rng, shape, dtype, device=device) if rng.random() < 0.3 else b
        x, y = rng.sample([a, b], 2)
        if len(a.dense.shape) < 3 or _is_coo(a):  # a compressed batch would be padded
            dense = [z.dense.contiguous() for z in (x, y)]
            stored = torch.kron(x.stored.contiguous(), y.stored.contiguous())
            yield Case((x, y), torch.kron(*dense), stored, is_exact=False)


def _added_slices(rng, device):
    for source in _samples(rng, device, SHAPES[:3] * 2):
        shape, dtype = list(source.dense.shape), source.dense.dtype
        dim = rng.randrange(len(shape))
        index = T([rng.randrange(3) for _ in range(shape[dim])])
        shape[dim] = 3
        a = dense_sample(rng, tuple(shape), dtype, device=device)
        if rng.random() < 0.3 and not source.tensor.dense_dim():
            a = sparse_sample(rng, FORMS[0], tuple(shape), dtype, device=device)
        stored = a.stored.index_add(dim, index, source.stored) if _is_coo(a) else None
        want = a.dense.index_add(dim, index, source.dense)
        yield Case((a, dim, index.to(device), source), want, stored, is_exact=False)


def _filled_diagonals(rng, device):
    for a in _samples(rng, device, [MATRIX, (6, 2), (4, 4)] * 2):
        value, wrap = rng.choice([0, 1]), rng.random() < 0.5
        stored = a.stored.clone().fill_diagonal_(True, wrap) if value else a.stored
        is_elementwise = a.tensor.layout in (COO, torch.sparse_csr) and not a.tensor.dense_dim()
        if is_elementwise or not value:
            want = a.dense.contiguous().clone().fill_diagonal_(value, wrap)
            yield Case((a, value, wrap), want, stored, is_canonical=False)


def _looked_up(rng, device):
    for a in _samples(rng, device, [MATRIX] * 2):
        ids = rng.choice([T([3, 0, 3]), T([[1, 2], [2, 0]])])
        yield Case((ids.to(device), a), a.dense[ids], a.stored[ids])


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
    "kron": [_krons],
    "gather": [_picked],
    "topk": [_best],
    "index_add": [_added_slices],
    "fill_diagonal_": [_filled_diagonals],
    "embedding": [_looked_up],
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


def _on_a_copy(spelling):
    return spelling._replace(call=lambda a, *given: spelling.call(a.detach().clone(), *given))


ADAPTERS.update(
    dict.fromkeys(["cat", "stack", "einsum"], _takes_anything),
    **dict.fromkeys(["unbind", "split", "chunk"], _last_piece),
    reversed_dims=_property("T"),
    matrix_transpose=_property("mT"),
    block_diag=_spread,
    fill_diagonal_=_on_a_copy,
    embedding=lambda spelling: spelling if "functional" in spelling.name else None,
    squeeze=_by_type_of_dim,
)
