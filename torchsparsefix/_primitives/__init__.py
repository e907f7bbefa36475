"""Registers the primitives: native kernels, the reference backend, fakes and gradients."""

from collections.abc import Callable
from typing import Any

import torch

from . import backends, gradients  # noqa: F401
from .fakes import FAKES
from .schemas import LIBRARY


def _by_position(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    names = [x.name for x in getattr(torch.ops.sparsefix, name).default._schema.arguments]
    return lambda *args: fake(**dict(zip(names, args, strict=False)))


backends.register()
for _name, _fake in FAKES.items():
    torch.library.register_fake(f"sparsefix::{_name}", _by_position(_name, _fake), lib=LIBRARY)
