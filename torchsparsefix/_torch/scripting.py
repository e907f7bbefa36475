"""Telling TorchScript to see one class as another."""

from .version import find


def compile_as(cls: type, twin: type) -> None:
    """Make TorchScript use `twin`, which it has compiled, wherever a script names `cls`."""
    if compiled := find("jit._state._get_script_class")(twin):  # None with PYTORCH_JIT=0
        cls._jit_override_qualname = compiled.qualified_name()  # type: ignore[attr-defined]
        find("jit._state._add_script_class")(cls, compiled)
