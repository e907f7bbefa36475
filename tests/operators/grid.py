"""The conformance grid: for each operator of the registry, its cases in each of its spellings."""

import itertools

import torch

from torchsparsefix._dispatch.record import OPERATORS

from ..support.samples import COO, FORMS, PLAIN_FORMS, arrays, dense_of, rebuilt, seeded
from . import cases, value_cases
from .attention_cases import attentions
from .cases import BATCH_SHAPES, MATRIX_SHAPES
from .diagonal_rows import DIAGONAL_ROWS
from .indexing_rows import INDEXING_ROWS
from .moment_rows import MOMENT_ROWS
from .product_rows import chains, coo_masks, row_products, written_samples
from .solve_rows import SOLVE_ROWS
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
    "multi_dot": [chains],
    "coo_mask": [coo_masks],
    "sampled_addmm_out": [written_samples],
    "hspmm": [row_products()],
    "smm": [row_products(), torch.smm],
    "sspaddmm": [row_products(is_added=True), torch.sspaddmm],
    "linear": [cases.linear_layers],
    "sddmm": [cases.sampled_products],
    "attention": [attentions],
    **SOLVE_ROWS,
    **DIAGONAL_ROWS,
    **INDEXING_ROWS,
    **MOMENT_ROWS,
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


def is_sparse(value):
    return isinstance(value, torch.Tensor) and value.layout is not torch.strided


def leaves(value):
    """List the items of nested lists and tuples."""
    return [y for x in value for y in leaves(x)] if isinstance(value, list | tuple) else [value]


def map_tensors(function, value):
    """Apply `function` to each tensor in nested lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, x) for x in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def copy_of(tensor):
    """Copy a tensor with no sparse operator, keeping the order of its entries."""
    copies = [x.resolve_conj().resolve_neg().contiguous().clone() for x in arrays(tensor)]
    return rebuilt(tensor, *copies) if is_sparse(tensor) else copies[0]


def learnable(tensor):
    """Rebuild a tensor on values that require a gradient, if its dtype can have one."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    *indices, values = arrays(copy_of(tensor))
    values = values.requires_grad_().clone()  # no leaf, so that it may be updated in place
    return rebuilt(tensor, *indices, values) if is_sparse(tensor) else values


def empty_destination(case, like):
    """Make an `out=` for a case's result. `like` is its first argument."""
    dtype = like.dtype if isinstance(case.want, str) else case.want.dtype
    layout = torch.strided if case.stored is None else COO
    return torch.empty(0, dtype=dtype, layout=layout, device=like.device)


def run(spelling, case, arguments):
    """Call a spelling with these arguments in place of the case's, and leave them unchanged."""
    options = dict(case.options)
    if spelling.kind == "out":
        options["out"] = empty_destination(case, leaves(arguments)[0])
    if spelling.kind == "in place" and not arguments[0].requires_grad:
        arguments = [copy_of(arguments[0]), *arguments[1:]]
    return spelling.call(*arguments, **options)
