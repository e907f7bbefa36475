"""The primitives: their schemas, their backends, and the functions that call them."""

from . import backends
from .fakes import FAKES, register_fake

backends.register()
for _name, _fake in FAKES.items():
    register_fake(_name, _fake)
