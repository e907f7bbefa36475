"""Registering kernels with PyTorch's dispatcher, and keeping and calling the stock ones."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .version import MissingName, find

_open, _get_schema = find("_C._dispatch_library"), find("_C._get_schema")
_has_kernel = find("_C._dispatch_has_computed_kernel_for_dispatch_key")
_registered = find("_C._dispatch_get_registrations_for_dispatch_key")
_has_fallback = find("_C._dispatch_has_backend_fallback")
_Key, _KeySet = find("_C.DispatchKey"), find("_C.DispatchKeySet")
for _method in ("define", "impl", "fallback", "reset"):
    find(f"_C._DispatchModule.{_method}")
for _attribute in ("_op", "_schema"):
    find(f"ops.aten.add.Tensor.{_attribute}")
find("_C._SafeKernelFunction.call_boxed")

Kernel = Callable[..., Any]
Number = bool | int | float | complex
_NUMBERS = (int, float, complex)


class Library:
    """Registrations in one namespace, which last until `close`.

    A `torch.library.Library` removes its own in an exit handler, ahead of the program's handlers,
    and refuses the program a kernel of its own for an operator that it holds.
    """

    def __init__(self, namespace: str, kind: str = "IMPL") -> None:
        self._handle = _open(kind, namespace, "", __file__, 0)

    def define(self, schema: str, *tags: torch.Tag) -> None:
        self._handle.define(schema, "", tags)

    def register(self, name: str, key: str, kernel: Kernel, *, with_keys: bool = False) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns when a kernel is replaced
            self._handle.impl(name, key, kernel, with_keys)

    def register_fallback(self, key: str, kernel: Kernel) -> None:
        """Serve every operator that has no kernel under `key`, unless another library does."""
        if not _has_fallback(getattr(_Key, key)):
            self._handle.fallback(getattr(_Key, key), kernel, False)

    def close(self) -> None:
        self._handle.reset()


class Parameter(NamedTuple):
    name: str
    is_tensor: bool
    default: Any


@functools.lru_cache(maxsize=16)  # each override asks several times in a row
def parameters(name: str) -> list[Parameter]:
    """List the parameters of an operator such as ``aten::add.out``."""
    base, _, overload = name.partition(".")
    try:
        schema = _get_schema(base, overload)
    except RuntimeError:
        raise MissingName(f"the operator {name}") from None
    return [
        Parameter(x.name, str(x.type) in ("Tensor", "Optional[Tensor]"), x.default_value)
        for x in schema.arguments
    ]


def writing_operators(key: str) -> list[str]:
    """List the in-place and ``out=`` operators of ATen that have a kernel under `key`."""

    def writes(name: str) -> bool:
        base, _, suffix = name.partition(".")
        return base.endswith("_") or (suffix.endswith("out") and parameters(name)[-1].name == "out")

    return sorted(x for x in _registered(key) if x.startswith("aten::") and writes(x))


def overload(name: str) -> Any:
    """Return the `torch.ops` object for a name such as ``aten::add.out``."""
    base, _, suffix = name.replace("::", ":").partition(".")
    return find(f"ops.{base.replace(':', '.')}.{suffix or 'default'}")


def quickest(name: str) -> Kernel:
    """Return the cheapest callable for an operator. `torch.compile` cannot trace it."""
    return overload(name)._op  # type: ignore[no-any-return]


class Stock:
    """The kernel that an operator has under one dispatch key now, kept for after it is replaced."""

    def __init__(self, name: str, key: str) -> None:
        self.name, self.key = name, key
        self.keys = _KeySet(getattr(_Key, key))
        self.tensors = [parameter.is_tensor for parameter in parameters(name)]
        slots = [slot for slot, is_tensor in enumerate(self.tensors) if is_tensor]
        self.number_slots = slots if len(slots) > 1 else []  # a lone tensor is the sparse one
        self.exists = _has_kernel(name, key)
        kernel: Any = torch.library.get_kernel(name, key) if self.exists else None
        self.boxed: Kernel = kernel.call_boxed if self.exists else self._refuse

    def _refuse(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{self.name} does not support these {self.key} arguments")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run a backend's kernel on the arguments that the dispatcher gave to its override.

        Those have bare numbers for some tensors, which the dispatcher does not take back.
        """
        for slot in self.number_slots:
            if slot < len(args) and isinstance(args[slot], _NUMBERS):
                return self.boxed(self.keys, *self._with_tensors(args), **kwargs)
        return self.boxed(self.keys, *args, **kwargs)

    def quickest(self) -> Kernel:
        """Return the cheapest callable that does as calling this object does."""
        return self.__call__ if self.number_slots else functools.partial(self.boxed, self.keys)

    def _with_tensors(self, args: tuple[Any, ...]) -> list[Any]:
        other = next(arg for arg in args if isinstance(arg, Tensor))

        def scalar(number: Number) -> Tensor:
            dtype = torch.result_type(other, number)
            if dtype is other.dtype and dtype.is_floating_point and other.dim():
                dtype = torch.float64  # which does not promote, and loses none of the number
            return torch.scalar_tensor(number, dtype=dtype, device="cpu")

        pairs = zip(args, self.tensors, strict=False)
        return [scalar(x) if wanted and isinstance(x, Number) else x for x, wanted in pairs]

    def without_gil(self, *args: Any) -> Any:
        """Run the kernel while other threads run Python. Its key must not have been overridden."""
        return overload(self.name).redispatch(self.keys, *args)
