"""The step that sparse add and sparse mul share."""

from .._layouts.parts import Parts
from .._primitives import calls


def is_alike(a: Parts, b: Parts) -> bool:
    """Whether the two have the same shape and format."""
    return (
        a.layout is b.layout
        and a.shape == b.shape
        and a.pattern.indices.dtype is b.pattern.indices.dtype
        and a.values.dim() == b.values.dim()
        and a.pattern.shape == b.pattern.shape
        and (a.values.dim() == 1 or a.values.shape[1:] == b.values.shape[1:])
    )


def merged(a: Parts, b: Parts, *, intersect: bool) -> Parts:
    values, pointers, indices = calls.merge(*a.pattern, a.values, *b.pattern, b.values, intersect)
    return Parts(a.layout, a.shape, a.pattern.like(pointers, indices), values, True)
