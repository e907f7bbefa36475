"""The primitives: their schemas, their backends, and the functions that call them."""

from collections.abc import Callable
from typing import Any

import torch

from .._torch.library import parameters
from . import backends
from .fakes import FAKES


def _by_position(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    names = [parameter.name for parameter in parameters(name)]
    return lambda *args: fake(**dict(zip(names, args, strict=False)))


backends.register()
for _name, _fake in FAKES.items():
    torch.library.register_fake(f"sparsefix::{_name}", _by_position(f"sparsefix::{_name}", _fake))
