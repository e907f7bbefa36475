"""Saving tensors and patterns for a backward pass, out of the reach of saved-tensor hooks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layouts.parts import Parts, is_inexact
from .._primitives.backends import is_gpu
from .._primitives.facts import CANONICAL, FLAGGED
from .._primitives.pattern import Pattern
from .._torch.autograd import is_checkpoints, saved_hooks, version_of, without_checkpoint_cache


def _savable(x: Any) -> Any:
    return x.clone() if x is not None and x.is_inference() else x


def savable(parts: Parts) -> Parts:
    """Copy those arrays of `parts` that were made in inference mode, which autograd cannot save."""
    p, values = parts.pattern, _savable(parts.values)
    pointers, indices = _savable(p.pointers), _savable(p.indices)
    if pointers is not p.pointers or indices is not p.indices:
        p = Pattern(pointers, indices, p.shape, p.facts)
    elif values is parts.values:
        return parts
    return Parts(parts.layout, parts.shape, p, values, parts.source)


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """Save tensors for the backward pass, copying those that were made in inference mode."""
    ctx.save_for_backward(*map(_savable, tensors))


def save_with_pattern(ctx: Any, p: Pattern, *tensors: Tensor | None) -> None:
    """Save a pattern and some tensors. A prepared matrix's pattern never changes, and is kept."""
    if p.is_owned:
        ctx.pattern = p
        save(ctx, *tensors)
    else:
        ctx.pattern, ctx.grid, ctx.facts = None, p.shape, lasting(p.facts, p.indices)
        save(ctx, p.pointers, p.indices, *tensors)


def saved_with_pattern(ctx: Any, saved: Sequence[Any]) -> tuple[Any, ...]:
    """Return what `save_with_pattern` was given, from the tensors that a backward function gets."""
    if ctx.pattern is not None:
        return ctx.pattern, *saved
    return Pattern(saved[0], saved[1], ctx.grid, ctx.facts), *saved[2:]


def lasting(facts: int, indices: Tensor) -> int:
    """Return the facts that still hold in backward, after NumPy may have written to the indices.

    The CPU checks again. A GPU would have to wait, so it keeps a claim that its kernels assert.
    """
    is_in_order = facts & FLAGGED or facts & CANONICAL == CANONICAL
    return FLAGGED if is_in_order and is_gpu(indices) else 0


class _Withheld(NamedTuple):
    """An index array or a mask that the program's hooks did not get."""

    array: Tensor
    version: int


class _FloatsOnly(NamedTuple):
    """Saved-tensor hooks that pass on to the program's hooks all but integer arrays."""

    their_pack: Callable[[Tensor], Any]
    their_unpack: Callable[[Any], Tensor]

    def pack(self, x: Tensor) -> Any:
        if is_inexact(x.dtype) or x.layout is not torch.strided:
            return self.their_pack(x)
        return _Withheld(x, version_of(x))

    def unpack(self, packed: Any) -> Tensor:
        if not isinstance(packed, _Withheld):
            return self.their_unpack(packed)
        if version_of(packed.array) != packed.version:  # autograd checks nothing under hooks
            raise RuntimeError(
                "the indices of a sparse tensor, which are needed for gradient computation, have "
                "been modified by an inplace operation"
            )
        return packed.array


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Keep the steps inside an operator from saved-tensor hooks and selective checkpoints.

    A hook may round what it gets, so it gets no index array. A checkpoint's hooks do get them: they
    drop each tensor and compute it again exactly, which frees its memory. A selective checkpoint
    would cache results that later steps write to, and skip those writes, so it recomputes them all.
    """
    hooks = saved_hooks()
    if hooks is None or isinstance(getattr(hooks[0], "__self__", None), _FloatsOnly):
        yield
        return
    with without_checkpoint_cache():
        if is_checkpoints(hooks[0]):
            yield
        else:
            ours = _FloatsOnly(*hooks)
            with torch.autograd.graph.saved_tensors_hooks(ours.pack, ours.unpack):
                yield
