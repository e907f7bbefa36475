"""Which of PyTorch's derivative formulas is running, and what each one's calls are for.

A formula calls `cos` or `expand` for a purpose that the arguments do not show. A record lists its
variants for such calls under `in_formulas`, by the sets named here, and the gate picks one. No
other module names a formula or looks at the stack.
"""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import COO, Shape, Unsupported
from .._torch.loading import OLD_FORMAT_READER
from .._torch.state import ENGINE_METHOD, current_node, node_number

_PACKAGE = __name__.partition(".")[0] + "."
_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_OTHER = "Other"  # stands for every formula that no set names
_names = {_OTHER}


def _formulas(*names: str) -> frozenset[str]:
    """Return a set of formulas, each named as its autograd node is: "Sin" for `SinBackward0`."""
    _names.update(names)
    return frozenset(names)


# These sum the gradient of a broadcast operand, which is dense if that operand is.
PRODUCT = _formulas("Mul")
QUOTIENT = _formulas("Div")
# These multiply by a sparse operand too, for the gradient of a dense one.
_WITH_A_FACTOR = _formulas("Addcmul", "Xlogy")
# Of dense tensors, these hand on a COO gradient as COO, and these fail on one.
_PASS_COO_ON = {"Add", "Sub", "Neg", "Mul", "Div", "Exp", "Log", "Clone", "T", "Transpose"}
_REFUSE_COO = {"View", "UnsafeView", "ReshapeAlias", "ToCopy", "Repeat", "Cumsum", "Embedding"}
# This expands the gradient of a sum to the operand's shape.
SUM = _formulas("Sum")
# These add a gradient's rows into an empty tensor of the operand's shape.
INDEXING = _formulas("Index", "IndexSelect")
# These compare the operand with its extremes, to find the entries that get the gradient.
EXTREMES = _formulas("Amax", "Amin", "LinalgVectorNorm", "Norm")
# This solves the adjoint system with what the forward kernel returned as its factors.
SOLVE = _formulas("LinalgSolveEx")
# For a constant matrix, this makes a gradient of zeros that nothing uses.
TRIANGULAR_SOLVE = _formulas("TriangularSolve")
# With create_graph=True, this casts its sparse mask to the type of a gradient that may be dense.
DROPOUT = _formulas("NativeDropout")
# This makes its operand dense.
LOG1P = _formulas("Log1P")
# By function: the formulas that apply it to the saved operand, and only multiply or select the
# gradient by the result. Computed at the stored entries alone, that masks the gradient.
MASKING = {
    "cos": _formulas("Sin"),
    "cosh": _formulas("Sinh"),
    "exp": _formulas("Erf", "Erfinv"),
    "pow": _formulas("Pow"),
    "ge": _formulas("Clamp", "ClampMin"),
    "le": _formulas("Clamp", "ClampMax"),
    "eq": _formulas("NanToNum"),
    "ne": _formulas("NanToNum"),
}
# After any formula, the engine fits each gradient to its operand's shape, and adds it to the
# operand's other gradients. This set comes last, since it holds all the names.
ANY = frozenset(_names)


def running() -> str:
    """Return the name of the formula that makes the current call, or "" if none does.

    Hooks, custom functions and a checkpoint's recomputation run under an autograd node too. They
    are the user's code, and their calls get "".
    """
    node = current_node()
    if node is None or not _is_called_by_the_engine(sys._getframe(1)):
        return ""
    name = _name(node)
    return name if name in _names else _OTHER


def only_in(names: frozenset[str], function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a kernel for a record's `gradient` that leaves any other caller to stock's refusal."""

    def kernel(*args: Any, **options: Any) -> Any:
        if running() not in names:
            raise Unsupported
        return function(*args, **options)

    return kernel


def note_dense_factor(*operands: Any, **options: Any) -> None:
    """Mark the autograd nodes of the dense tensors that a sparse one is multiplied or divided by.

    Autograd refuses a compressed gradient for a dense tensor, but does not show a node's layout.
    """
    for x in operands if torch.is_grad_enabled() else ():
        node: Any = isinstance(x, Tensor) and x.layout is torch.strided and x.grad_fn
        if node:
            node.metadata[_PACKAGE, x.output_nr] = x.shape


def layout_for_dense_factor(shape: Shape, layout: torch.layout) -> torch.layout:
    """Return the layout for a gradient of this shape that the running formula has in `layout`.

    It changes only for a dense factor. That keeps a COO gradient, as in stock, unless a formula on
    its way would refuse it. An expanded factor takes COO, which is summed at once.
    """
    is_product = running() in PRODUCT | QUOTIENT | _WITH_A_FACTOR
    for node, slot in current_node().next_functions if is_product else ():
        leaf = getattr(node, "variable", None)
        if leaf is not None and leaf.layout is torch.strided and leaf.shape == shape:
            return COO if layout is COO else torch.strided
        if node is not None and node.metadata.get((_PACKAGE, slot)) == shape:
            keeps_coo = _name(node) == "Expand" or (layout is COO and not _meets_refusal(node))
            return COO if keeps_coo else torch.strided
    return layout


def _name(node: Any) -> str:
    return str(node.name()).rpartition("Backward")[0]


def _meets_refusal(node: Any, depth: int = 6) -> bool:
    """Return True if a COO gradient handed to this node soon reaches one that needs a dense one."""
    name = "" if node is None else _name(node)
    if name not in _PASS_COO_ON or not depth:
        return name in _REFUSE_COO
    return any(_meets_refusal(below, depth - 1) for below, _ in node.next_functions)


def running_node() -> int | None:
    """Return the number of the autograd node that this thread is in, or None."""
    node = current_node()
    return None if node is None else node_number(node)


def stack_level() -> int:
    """Return the `stacklevel` at which the caller's warning names the code that called us."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and _is_ours(frame):
        frame, level = frame.f_back, level + 1
    return level


def is_reading_old_format() -> bool:
    """Return True while `torch.load` reads its old format, whose tensors are filled last."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not OLD_FORMAT_READER.__code__:
        frame = frame.f_back
    return frame is not None


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_PACKAGE)


def _is_called_by_the_engine(frame: FrameType | None) -> bool:
    """Return True if only this package and dispatch modes lie between the engine and `frame`.

    Formulas are C++, and have no frames. The engine is entered from a frame that calls its method,
    or runs at the bottom of a device's thread.
    """
    has_other_code = is_relayed = False
    while frame is not None:
        code = frame.f_code
        if ENGINE_METHOD in code.co_names:
            break
        if code.co_name == "__torch_dispatch__":  # all above it serves a call from below it
            has_other_code, is_relayed = False, True
        elif not (is_relayed and code.co_flags & _ANY_ARGUMENTS == _ANY_ARGUMENTS):  # a decorator
            has_other_code, is_relayed = has_other_code or not _is_ours(frame), False
        frame = frame.f_back
    return not has_other_code
