"""The gradient of a huge expanded tensor that is read at a few positions.

That gradient is dense, and too large to form. It goes to `expand`'s formula, which only sums it.
So it is formed only if something else looks at it, such as a hook.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._layouts.elements import elements
from .._layouts.parts import Parts
from .._layouts.sampling import sample_dense
from .._primitives import calls
from .._primitives.facts import VALID
from .._primitives.pattern import Pattern
from .._torch.state import is_tracked
from .._torch.subclass import Wrapper, map_instances
from .node import Rule, record
from .saving import save

# Up to this many elements, the gradient may as well be formed.
_SMALL = 1 << 22
_SUM = torch.ops.aten.sum


class _Scattered(Wrapper):
    """Zeros, with `terms` added at `coords`."""

    coords: Tensor
    terms: Tensor

    def _summed(self, dims: set[int]) -> Tensor:
        sparse_dim, coords, terms = self.coords.shape[0], self.coords.clone(), self.terms
        shape = [1 if dim in dims else size for dim, size in enumerate(self.shape)]
        for dim in dims:
            if dim < sparse_dim:
                coords[dim] = 0
            else:
                terms = terms.sum(dim - sparse_dim + 1, keepdim=True)
        return calls.to_dense(Pattern(None, coords, tuple(shape[:sparse_dim]), VALID), terms)

    @functools.cached_property
    def formed(self) -> Tensor:
        return self._summed(set())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (
            func in (_SUM.default, _SUM.dim_IntList)
            and not kwargs
            and "formed" not in vars(args[0])
        ):
            if len(args) == 1:
                return args[0].terms.sum()
            if len(args) == 3 and args[1] and args[2]:  # over some dimensions, which it keeps
                return args[0]._summed({dim % args[0].dim() for dim in args[1]})
        args, kwargs = map_instances(cls, lambda x: x.formed, (args, kwargs or {}))
        return func(*args, **kwargs)


def _scatter(ctx: Any, terms: Tensor, coords: Tensor, shape: torch.Size) -> Tensor:
    save(ctx, coords)
    scattered = _Scattered(shape, terms.dtype, terms.device)
    scattered.coords, scattered.terms = coords, terms.detach()
    return scattered


def _pick(ctx: Any, dense: Tensor, coords: Tensor) -> Tensor:
    save(ctx, coords)
    ctx.shape = dense.shape
    return dense[tuple(coords)]


# Each is the other's derivative.
_SCATTER: Rule = Rule(_scatter, lambda ctx, grad, coords: [record(_PICK, grad, coords)])
_PICK: Rule = Rule(_pick, lambda ctx, grad, coords: [record(_SCATTER, grad, coords, ctx.shape)])


def sample_factor(dense: Tensor, parts: Parts) -> Tensor:
    """Do as `sample_dense` does, without forming the gradient of a huge expanded tensor."""
    node = dense.grad_fn if is_tracked(dense) else None  # which raises for some stale views
    sparse_dim = dense.dim() - parts.dense_dim
    is_expanded = node is not None and node.name() == "ExpandBackward0"
    if not (is_expanded and dense.numel() > _SMALL and sparse_dim > 0):
        return sample_dense(dense, parts)
    rows = zip(elements(parts).pattern.indices[-sparse_dim:], dense.shape, strict=False)
    coords = torch.stack([row if size != 1 else torch.zeros_like(row) for row, size in rows])
    found: Tensor = record(_PICK, dense, coords)
    return found.reshape(parts.count, *parts.block, *dense.shape[sparse_dim:])
