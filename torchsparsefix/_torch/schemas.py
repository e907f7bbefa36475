"""What the dispatcher knows about an operator: its schema, and the keys that it has kernels for."""

import functools
from typing import NamedTuple

import torch

from .library import overload
from .version import find

has_kernel = find("_C._dispatch_has_kernel_for_dispatch_key")
_registered = find("_C._dispatch_get_registrations_for_dispatch_key")


class Signature(NamedTuple):
    parameters: list[str]
    aliased: set[str]  # the parameters that it writes to, or returns a view of
    is_pointwise: bool
    rebinds: bool  # whether it gives a tensor another shape or other memory, as `set_` does


@functools.cache
def signature(name: str) -> Signature:
    """Describe an operator such as ``aten::add.out``."""
    op = overload(name)
    arguments = op._schema.arguments
    return Signature(
        [x.name for x in arguments],
        {x.name for x in arguments if x.alias_info is not None},
        torch.Tag.pointwise in op.tags,
        torch.Tag.inplace_view in op.tags,
    )


def operators_with(key: str) -> set[str]:
    """Return the operators of ATen that have a kernel under `key`."""
    return {name for name in _registered(key) if name.startswith("aten::")}
