"""The calls that work on the formula of a deferred tensor, and so form no messages.

Each rule returns None for arguments that it does not serve. The call then gets ordinary tensors,
and gives PyTorch's own result or error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .deferred import RULES, Deferred, Function, is_ordinary, is_valid, stand_in
from .messages import Messages


def _rule(*names: str) -> Callable[[Function], Function]:
    def add(rule: Function) -> Function:
        owners = Tensor, torch
        RULES.update({getattr(x, name): rule for name in names for x in owners if hasattr(x, name)})
        return rule

    return add


def _formula(tensor: object) -> Messages | None:
    return tensor.formula() if isinstance(tensor, Deferred) else None


@_rule("expand_as")
def _expanded(function: Function, tensor: Any = None, other: Any = None) -> Tensor | None:
    return tensor.expand(other.shape) if is_ordinary(tensor) and _formula(other) else None


@_rule("view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze")
def _reshaped(function: Function, tensor: Any = None, *args: Any, **options: Any) -> Tensor | None:
    messages = _formula(tensor)
    if not messages or any(isinstance(x, torch.dtype | Tensor) for x in (*args, *options.values())):
        return None
    result = messages.reshaped(tuple(function(stand_in(tensor), *args, **options).shape))
    return result and Deferred.of(result, lambda: tensor.formed().view(result.shape), tensor)


@_rule("contiguous", "float", "double")
def _unchanged(function: Function, tensor: Any = None, *args: Any, **options: Any) -> Tensor | None:
    dtype = getattr(torch, function.__name__, None)
    is_same = _formula(tensor) and not (args or options) and dtype in (None, tensor.dtype)
    return tensor if is_same else None


@_rule("mul", "multiply", "__mul__", "__rmul__")
def _multiplied(function: Function, *args: Any, **options: Any) -> Tensor | None:
    if len(args) != 2 or options:
        return None
    # The larger operand stays deferred. A smaller deferred one is a factor, and is formed.
    a, b = sorted(args, key=lambda x: -x.numel() if _formula(x) else 1)
    messages, other = _formula(a), _formula(b)
    if messages and other and (result := messages.times(other)):
        return Deferred.of(result, lambda: a.formed() * b.formed(), a, b)
    if not messages or (other and a.numel() == b.numel()):
        return None
    return _scaled(a, b.formed() if isinstance(b, Deferred) else b, torch.mul)


@_rule("div", "divide", "true_divide", "__truediv__")
def _divided(function: Function, *args: Any, **options: Any) -> Tensor | None:
    if len(args) != 2 or options or not _formula(args[0]):
        return None
    a, b = args
    is_smaller = isinstance(b, Deferred) and b.numel() < a.numel()
    return _scaled(a, b.formed() if is_smaller else b, torch.div)


@_rule("neg", "negative", "__neg__")
def _negated(function: Function, *args: Any, **options: Any) -> Tensor | None:
    return _scaled(args[0], -1, torch.mul) if len(args) == 1 and not options else None


def _scaled(tensor: Deferred, by: Any, function: Function) -> Tensor | None:
    is_number = isinstance(by, int | float)
    if not (is_number or (is_ordinary(by) and by.device == tensor.device and not by.is_complex())):
        return None
    if not (messages := tensor.formula()) or (not is_number and by.numel() >= tensor.numel()):
        return None
    dtype = torch.result_type(stand_in(tensor), by)
    kept = by if is_number else by.clone()  # the caller may write to it before it is used
    wide = torch.promote_types(dtype, torch.float32)
    factor = torch.tensor(by, dtype=wide) if is_number else kept.to(wide)
    result = messages.scaled(factor.reciprocal() if function is torch.div else factor, dtype)
    return result and Deferred.of(result, lambda: function(tensor.formed(), kept), tensor)


@_rule("sum", "mean")
def _summed(
    function: Function,
    tensor: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    **options: Any,
) -> Tensor | None:
    messages, dims = _formula(tensor), dim if isinstance(dim, tuple | list) else [dim]
    if not messages or options or not dims or not all(type(x) is int for x in dims):
        return None
    rank = len(messages.shape)
    kept = rank - len(dims)
    if kept < 1 or sorted(x + rank * (x < 0) for x in dims) != [*range(kept, rank)]:
        return None
    if tensor.is_kept() or (sums := messages.summed(kept)) is None:
        return None
    tensor.mark_bypassed()
    sums = sums[(..., *[None] * len(dims))] if keepdim else sums
    # PyTorch's result is no view, and a view refuses `detach_` and some writes.
    return sums / (tensor.numel() // sums.numel()) if function.__name__ == "mean" else sums.clone()


def _reduced(source: Any, targets: Tensor, dim: int, initial: Tensor, reduce: str) -> Tensor | None:
    """Reduce deferred messages by target as `Messages.reduced` does, if the arguments fit."""
    messages = source.messages
    rank, along = len(messages.shape), messages.dim
    fits = (
        dim in (along, along - rank)
        and initial.dim() == rank
        and initial.shape[:along] + initial.shape[along + 1 :] == messages.row_shape
        and (initial.dtype, initial.device) == (messages.dtype, source.device)
        and targets.shape == (messages.edges,)
        and not source.is_kept()
        and is_valid(targets, initial.shape[along], source.device)
    )
    result: Tensor | None = messages.reduced(targets, initial, reduce) if fits else None
    if result is not None:
        source.mark_bypassed()
    return result


@_rule(
    *(name + end for name in ("scatter_add", "scatter_reduce", "index_add") for end in ("", "_"))
)
def _scattered(function: Function, *args: Any, **options: Any) -> Tensor | None:
    name = function.__name__
    names = "input", "dim", "index", "source" if name.startswith("index") else "src", "reduce"
    given = dict(zip(names, args, strict=False)) | options
    out, dim, index, source, reduce = (given.pop(x, None) for x in names)
    includes_out = given.pop("include_self", True)
    messages = _formula(source)
    if (
        given
        or len(args) > len(names)
        or not (messages and is_ordinary(index) and is_ordinary(out))
    ):
        return None
    if name.startswith("scatter"):  # the index must be a vector, expanded
        steps = zip(index.stride(), index.shape, strict=True)
        varying = {k for k, (stride, size) in enumerate(steps) if stride and size > 1}
        if index.shape != messages.shape or not varying <= {messages.dim}:
            return None
        index = index.as_strided((messages.edges,), (index.stride(messages.dim),))
    is_extreme = reduce in ("amax", "amin") and not includes_out and not out.requires_grad
    if not (is_extreme or reduce in (None, "sum", "mean")):
        return None
    if (found := _reduced(source, index, dim, out, reduce if is_extreme else "sum")) is None:
        return None
    out = out if name.endswith("_") else out.clone()
    if is_extreme:
        return out.copy_(found)
    if reduce != "mean" and includes_out:
        return out.add_(found)
    counts = torch.bincount(index, minlength=out.shape[dim])
    counts = counts.view(-1, *[1] * (out.dim() - messages.dim - 1))
    out = (out if includes_out else out.masked_fill_(counts > 0, 0)).add_(found)
    return out.div_((counts + includes_out).clamp_min(1)) if reduce == "mean" else out
