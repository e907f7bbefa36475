"""Arguments for every ATen operator that has a sparse CPU kernel, made from its schema.

A tensor parameter takes a 6 x 6 matrix, sparse or dense, unless the tables here say otherwise.
"""

import dataclasses
import itertools

import torch

import torchsparsefix
from torchsparsefix._dispatch.overrides import table

MATRIX, VECTOR, BATCH = (6, 6), (6,), (2, 6, 6)


@dataclasses.dataclass(repr=False)
class Operand:
    """Stands for a tensor argument, until a trial builds it."""

    is_sparse: bool
    shape: tuple = MATRIX
    dtype: torch.dtype = torch.float64
    is_out: bool = False
    is_invertible: bool = False

    def __repr__(self):
        return "sparse" if self.is_sparse else "dense"


_SHOWS_STORAGE = "it reports how the tensor is stored, and follows no index"
_NO_OPERAND = "it has no sparse operand"
_NEEDS_A_GPU = "it needs an accelerator"

# The operators that get no sample, by base name, and why.
EXEMPT = {
    **dict.fromkeys(
        [
            "_indices",
            "_values",
            "indices",
            "values",
            "crow_indices",
            "col_indices",
            "ccol_indices",
            "row_indices",
            "_nnz",
            "is_coalesced",
        ],
        _SHOWS_STORAGE,
    ),
    **dict.fromkeys(
        [
            "empty",
            "eye",
            "zeros",
            "_sparse_coo_tensor_with_dims",
            "_sparse_coo_tensor_with_dims_and_tensors",
        ],
        _NO_OPERAND,
    ),
    "_pin_memory": _NEEDS_A_GPU,
    "_coalesced": "it sets the flag on the caller's word",
    **dict.fromkeys(
        ["bernoulli", "view", "index_add", "index_put", "_index_put_impl", "linalg_lu_solve"],
        "it only serves a step of one of PyTorch's own formulas, and refuses other calls",
    ),
}

# For these only a crash or an invalid result is a fault, since no values can be compared.
UNSPECIFIED = {
    "empty_like": "its values are uninitialised",
    "normal": "it draws a number for each stored entry",
    "native_dropout": "it draws a number for each stored entry",
}

# These treat the repeats of a position one by one, as stock does, so only order is compared.
COUNT_REPEATS = {
    "_sparse_mm_reduce_impl": "`reduce=` ranges over stored entries",
    "_sparse_mm_reduce_impl_backward": "`reduce=` ranges over stored entries",
    "_sparse_mm": "`reduce=` ranges over stored entries",
    "fill": "it sets every stored entry",
    "sparse_sampled_addmm": "each repeat gets the whole product, as an edge of a multigraph does",
    "sparse_mask": "each repeat in the mask gets the whole value",
}

# These follow no index, and an index that was out of bounds may lie inside their larger result.
ENLARGE = {"cat", "resize", "resize_as_sparse", "sparse_resize"}

_POSITIONS = torch.tensor([3, 0, 3, 5, 1, 2])
_INVERTIBLE = [Operand(True, is_invertible=True)]

# By parameter name: the values to try, for parameters that are no operand or have no default.
VALUES = {
    "dim": [0, 1],
    "dim0": [0],
    "dim1": [1],
    "dims": [[1, 0]],
    "index": [1],
    "indices": [[_POSITIONS], [None, _POSITIONS], [_POSITIONS, _POSITIONS.flip(0)]],
    "start": [1],
    "end": [5],
    "step": [1],
    "k": [2],
    "upper": [False, True],
    "length": [4],
    "size": [[6, 6]],
    "input_sizes": [[6, 6]],
    "split_sizes": [[2, 4]],
    "pad": [[1, 2]],
    "blocksize": [[2, 2]],
    "sparse_dim": [2],
    "dense_dim": [0],
    "keepdim": [False, True],
    "half_to_float": [False],
    "rounding_mode": [None, "floor"],
    "reduce": ["sum", "amax"],
    "dtype": [torch.float64],
    "p": [2],
    "exponent": [2],
    "threshold": [0],
    "value": [0],
    "other": [2, 0],
    "weight": [0.25],
    "min": [-0.25],
    "max": [0.25],
    "min_val": [-0.25],
    "max_val": [0.25],
    "lambd": [0.25],
    "negative_slope": [0.5],
    "decimals": [1],
    "alpha": [1],
    "scale": [1],
    "input_scale": [1],
    "is_result": [False],
    "self_is_result": [False],
    "train": [True],
    "output_mask": [[True, True]],
}
_TRIED_DESPITE_A_DEFAULT = ("dim", "keepdim", "min", "max", "start", "end")

# By base name: shapes of operands (tuples), their dtypes, and other arguments (lists of choices).
SPECIAL = {
    "mv": {"vec": VECTOR},
    "addmv": {"self": VECTOR, "vec": VECTOR},
    "bmm": {"self": BATCH, "mat2": BATCH},
    "index_select": {"index": [_POSITIONS]},
    "select_backward": {"input_sizes": [[6, 6, 6]]},
    "slice_backward": {"input_sizes": [[8, 6], [6, 8]], "end": [7]},
    "where": {"condition": torch.bool},
    "masked_fill": {"mask": torch.bool, "value": [0, torch.tensor(0.0)]},
    "native_dropout": {"p": [0.5]},
    "native_dropout_backward": {"mask": torch.bool},
    "view_as_real": {"self": torch.complex128},
    "view_as_complex": {"self": (6, 6, 2)},
    "_conj_physical": {"self": torch.complex128},
    "conj_physical": {"self": torch.complex128},
    "_sparse_broadcast_to": {"size": [[2, 6, 6]]},
    "expand": {"size": [[2, 6, 6]]},
    "squeeze": {"self": (1, 6, 6)},
    "resize": {"size": [[6, 6], [6, 12], [12, 6]]},
    "sparse_resize": {"size": [[12, 12]]},
    "_to_sparse": {"layout": [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]},
    "_to_copy": {"dtype": [torch.float32, torch.int64]},
    "_sparse_sum_backward": {"grad": VECTOR},
    "_sparse_mm_reduce_impl_backward": {
        "reduce": ["sum", "mean"],
        "arg_out": [torch.empty(0, dtype=torch.int64)],
    },
    "native_norm": {"dim": [[]], "dtype": [None]},
    "le": {"other": [-1]},
    "norm": {"dim": [[], [0], [1]]},
    "gather": {"index": [_POSITIONS.view(2, 3)]},
    "triangular_solve": {"A": _INVERTIBLE},
    "linalg_solve_triangular": {"self": _INVERTIBLE},
    "_linalg_solve_ex": {"A": _INVERTIBLE},
    "_spsolve": {"A": _INVERTIBLE, "B": VECTOR},
    **{
        f"bitwise_{word}": {"self": torch.int64, "other": torch.int64}
        for word in ("and", "or", "xor")
    },
    # These change zeros, and so take only a tensor with one long dimension.
    "bitwise_not": {"self": [Operand(True, (1, 6), torch.int64)]},
    **dict.fromkeys(
        [
            "cos",
            "cosh",
            "exp",
            "log",
            "log2",
            "log10",
            "logical_not",
            "reciprocal",
            "rsqrt",
            "sigmoid",
        ],
        {"self": (1, 6)},
    ),
}


def _with_a_sparse_kernel():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return {
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
        and (has_kernel(name, "SparseCPU") or has_kernel(name, "SparseCsrCPU"))
    }


def overloads():
    """Return the overloads with a sparse CPU kernel, stock's or ours, by base name.

    Hundreds more have our fallback, which runs on dense copies. `mse_loss` stands for those.
    """
    with torchsparsefix.unpatched():
        names = _with_a_sparse_kernel() | {"mse_loss"}
    names |= _with_a_sparse_kernel() & {x.name.removeprefix("aten::") for x in table()}
    found = {}
    for name in sorted(names):
        packet, _, suffix = name.partition(".")
        overload = getattr(getattr(torch.ops.aten, packet), suffix or "default")
        found.setdefault(packet.rstrip("_"), []).append(overload)
    return found


def _choices(parameter, special):
    """Return the values to try for a parameter: None for its default, and [] if none is known."""
    name, kind, given = parameter.name, str(parameter.type), special.get(parameter.name)
    is_tensor = kind in ("Tensor", "Optional[Tensor]")
    if isinstance(given, list):
        fitting = [x for x in given if isinstance(x, torch.Tensor | Operand) == is_tensor]
        if fitting:
            return fitting
    if is_tensor:
        how = {"shape": given} if isinstance(given, tuple) else {}
        how |= {"dtype": given} if isinstance(given, torch.dtype) else {}
        return [Operand(is_sparse, is_out=parameter.is_out, **how) for is_sparse in (True, False)]
    if kind == "List[Tensor]":
        return [[Operand(True), Operand(True)]]
    if parameter.has_default_value() and name not in _TRIED_DESPITE_A_DEFAULT:
        return None
    values = VALUES.get(name, [])
    return [[x] if "List[int]" in kind and isinstance(x, int) else x for x in values]


def samples(base, overload):
    """Yield keyword arguments for an overload, with at least one sparse input in each."""
    parameters = overload._schema.arguments
    choices = {x.name: _choices(x, SPECIAL.get(base, {})) for x in parameters}
    choices = {name: values for name, values in choices.items() if values is not None}
    for values in itertools.product(*choices.values()):
        if any(x.is_sparse and not x.is_out for x in operands(values)):
            yield dict(zip(choices, values, strict=True))


def operands(values):
    flat = (y for x in values for y in (x if isinstance(x, list) else [x]))
    return [x for x in flat if isinstance(x, Operand)]
