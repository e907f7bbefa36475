"""Running calls as a program would make them, from inside a kernel or a dispatch handler."""

import contextlib
from collections.abc import Iterator

import torch

from .state import is_below_autograd
from .version import find

_takes_tangents = find("_C._is_fwd_grad_enabled")
_force_keys = find("_C._ForceDispatchKeyGuard")
_included, _excluded = (find(f"_C._dispatch_tls_local_{x}_set") for x in ("include", "exclude"))
_AUTOGRAD_KEYS = [
    find(f"_C.DispatchKey.{name}")
    for name in (
        "AutogradFunctionality",
        "AutogradOther",
        "AutogradNestedTensor",
        "ADInplaceOrView",
    )
]


def is_inside_an_operator() -> bool:
    """Return True in a kernel or in a custom function's `forward`, where autograd has its inputs.

    Such a `forward` differs from a `no_grad` block in that it switches tangents off too.
    """
    return not torch.is_inference_mode_enabled() and (is_below_autograd() or not _takes_tangents())


@contextlib.contextmanager
def as_at_top_level(is_grad_enabled: bool, is_inference: bool) -> Iterator[None]:
    """Enter these modes, with autograd's layers back on if a caller has switched them off."""
    excluded = _excluded()
    for key in _AUTOGRAD_KEYS:
        excluded = excluded.remove(key)
    with (
        _force_keys(_included(), excluded),
        torch.inference_mode(is_inference),
        torch.set_grad_enabled(is_grad_enabled),
    ):
        yield
