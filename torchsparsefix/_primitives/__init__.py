"""Registers the primitives: native kernels, the reference backend, fakes and gradients."""

import torch

from . import backends, fakes, gradients  # noqa: F401
from .schemas import LIBRARY, SCHEMAS

backends.register()
for _name in SCHEMAS:
    torch.library.register_fake(f"sparsefix::{_name}", getattr(fakes, _name), lib=LIBRARY)
