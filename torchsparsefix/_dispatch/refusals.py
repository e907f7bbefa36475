"""The error for a call that no sparse kernel serves, which says what to write instead."""

import re

from .._layouts.parts import is_sparse
from .._stock import formulas
from .._torch.schemas import signature
from .arguments import Arguments, Options, tensors_in

# By a pattern for the operator's name: the nearest call that takes sparse tensors.
_ALTERNATIVES = {
    "_(log_)?softmax": "torch.sparse.softmax and log_softmax range over the stored entries.",
    "linalg_(inv|lu|cholesky|ldl).*|cholesky.*": "To solve a system, use torch.linalg.solve(a, b).",
    "_?linalg_eig.*": "torch.lobpcg finds a few eigenpairs of a symmetric matrix.",
    "_linalg_svd": "torch.svd_lowrank and torch.pca_lowrank find the leading singular vectors.",
    "as_strided|_reshape_alias|view|empty_strided|unfold": (
        "A sparse tensor has no strides. reshape, flatten and contiguous work inside "
        "`with torchsparsefix.sparse_mode():`."
    ),
}
_ON_VALUES = (
    "To apply it to the stored entries only, call it on a.coalesce().values(), and build a tensor "
    "from the result and the same indices."
)
_TO_CREATE = "To make a sparse tensor, use to_sparse() or torch.sparse_coo_tensor."


def _size_in_words(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.0f} TB"


def _advice(name: str, args: Arguments, options: Options) -> list[str]:
    base = name.removeprefix("aten::").partition(".")[0]
    found = [text for pattern, text in _ALTERNATIVES.items() if re.fullmatch(pattern, base)]
    sparse = [x for x in tensors_in((*args, *options.values())) if is_sparse(x)]
    if formulas.running():
        found.append(
            "PyTorch's gradient formula made this call. Try the forward pass inside "
            "`with torchsparsefix.sparse_mode():`, or on to_dense() of its sparse operand."
        )
    elif not sparse:
        found.append(_TO_CREATE)
    elif base.endswith("_") or "out" in options:
        found.append(f"Compute a dense result from dense operands. {_TO_CREATE}")
    else:
        if name.startswith("aten::") and signature(name).is_pointwise:
            found.append(_ON_VALUES)
        size = _size_in_words(sum(x.numel() * x.itemsize for x in sparse))
        found.append(f"{'Or call' if found else 'Call'} it on a.to_dense(), which takes {size}.")
    return found


def refusal(name: str, key: str, args: Arguments, options: Options) -> NotImplementedError:
    """Return the error for a call. It has stock's type and first sentence, which programs test."""
    advice = " ".join(_advice(name, args, options))
    return NotImplementedError(
        f"Could not run '{name}' with arguments from the '{key}' backend. Neither PyTorch nor "
        f"torchsparsefix has a sparse kernel for this call. {advice}"
    )
