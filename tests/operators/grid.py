"""The conformance grid: for each operator of the registry, its cases in each of its spellings."""

import itertools

import torch

from torchsparsefix._dispatch.record import OPERATORS

from ..support.samples import COO, FORMS, PLAIN_FORMS, dense_of, seeded
from . import cases, value_cases
from .attention_cases import attentions
from .cases import BATCH_SHAPES, MATRIX_SHAPES
from .indexing_rows import INDEXING_ROWS
from .spellings import Spelling, spellings

_COO, _CSR, _CSC, _BSR, _BSC = PLAIN_FORMS
_COO_FORMS = [form for form in FORMS if form.layout is COO]
_MATRIX, _VECTOR = MATRIX_SHAPES[:1], [((4, 6), (6,))]


def _to_blocks(form):
    return cases.conversions(form, arguments=lambda a, target: (target.block,))


# By operator: what yields its cases, and then any of PyTorch's calls that lead to it.
ROWS = {
    "add": [cases.sums(torch.add), torch.add],
    "sub": [cases.sums(torch.sub), torch.sub],
    "rsub": [cases.sums(torch.rsub)],
    "mul": [cases.elementwise_products, lambda a, b: a * b],
    "relu": [cases.unary(torch.relu)],
    **value_cases.ROWS,
    "to_dense": [cases.dense_forms, torch.Tensor.to_dense],
    "coalesce": [cases.coalesced_forms(), torch.Tensor.coalesce],
    "coalesce_kernel": [cases.coalesced_forms(_COO_FORMS)],
    "eliminate_zeros": [cases.nonzero_entries],
    "to_sparse": [
        cases.conversions(
            *PLAIN_FORMS,
            options=lambda form: {"layout": form.layout, "blocksize": form.block or None},
        )
    ],
    "to_sparse_dims": [
        cases.conversions(_COO, arguments=lambda a, _: (a.tensor.dim() - a.tensor.dense_dim(),))
    ],
    "to_sparse_csr": [cases.conversions(_CSR)],
    "to_sparse_csc": [cases.conversions(_CSC)],
    "to_sparse_bsr": [_to_blocks(_BSR)],
    "to_sparse_bsc": [_to_blocks(_BSC)],
    "coo_tensor": [cases.constructions(_COO_FORMS)],
    "compressed_tensor": [cases.constructions(PLAIN_FORMS[1:])],
    "embedding_gradient": [cases.embedding_gradients],
    "mm": [
        cases.products([*MATRIX_SHAPES, *_MATRIX * 3, ((4, 6), (4, 6))]),
        torch.mm,
        torch.matmul,
    ],
    "sparse_sparse_matmul": [cases.products(MATRIX_SHAPES * 3, only=COO)],
    "mv": [cases.products(_VECTOR * 6), torch.mv],
    "bmm": [cases.products([((2, 4, 6), (2, 6, 6)), ((0, 4, 6), (0, 6, 6))]), torch.bmm],
    "addmm": [cases.added_products(_MATRIX * 5, [(4, 6), (4, 6), (6,), (), (4, 1)]), torch.addmm],
    "sparse_addmm": [cases.added_products(_MATRIX * 2, [(4, 6), (6,)]), torch.sparse.addmm],
    "addmv": [cases.added_products(_VECTOR * 6, [(4,), (1,)]), torch.addmv],
    "sparse_mm": [
        lambda *draw: itertools.chain(
            cases.products(MATRIX_SHAPES)(*draw), cases.reductions(*draw)
        ),
        torch.sparse.mm,
    ],
    "spmm": [
        lambda *draw: itertools.chain(cases.products(BATCH_SHAPES)(*draw), cases.reductions(*draw))
    ],
    "matmul": [cases.products(BATCH_SHAPES[3:6] + _MATRIX)],
    "reflected_matmul": [cases.products(BATCH_SHAPES[4:5] + _MATRIX, swap=True)],
    "linear": [cases.linear_layers],
    "sddmm": [cases.sampled_products],
    "attention": [attentions],
    **INDEXING_ROWS,
    "diagonal_copy": INDEXING_ROWS["diagonal"][:1],
}


def spellings_of(name):
    extra = [Spelling(call.__name__, "plain", call) for call in ROWS[name][1:]]
    return spellings(OPERATORS[name]) + extra


def grid(name, seed, device, kinds=None):
    """Each case, with the least used of the spellings that take it."""
    uses = {x: 0 for x in spellings_of(name) if kinds is None or x.kind in kinds}
    for case in ROWS[name][0](seeded(name, seed), device):
        fitting = [x for x in uses if x.accepts(case.arguments, case.options)]
        if fitting:
            spelling = min(fitting, key=uses.get)
            uses[spelling] += 1
            yield spelling, case


def assert_values(case, got):
    tolerance = {"rtol": 0, "atol": 0} if case.is_exact else {}
    torch.testing.assert_close(dense_of(got), case.want.to(got.dtype), **tolerance)
