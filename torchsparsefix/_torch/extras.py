"""What `torch.nn.Module` offers its subclasses only under private names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .version import find

for _method in ("_apply", "_save_to_state_dict", "_load_from_state_dict"):
    find(f"nn.Module.{_method}")

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def hooks_of(module: torch.nn.Module) -> list[Any]:
    return [hook for name in _HOOKS for hook in getattr(module, name).values()]


def resize(parameter: Tensor, shape: torch.Size) -> None:
    """Gives a parameter new memory of another shape. An optimizer that holds it still does.

    Autograd remembers the old shape while an old graph lives, unless the dtype changes.
    """
    new = parameter.new_empty(shape)
    parameter.grad = None
    parameter.data = new.new_empty(0, dtype=torch.half if new.dtype is torch.float else torch.float)
    parameter.data = new


class ModuleWithExtras(torch.nn.Module):
    """A module with state that is neither a parameter nor a buffer, and may resize the former."""

    def _follow_parameters(self) -> None:
        """Called after the parameters were moved, cast or loaded."""

    def _extras(self) -> dict[str, Tensor]:
        """What the state dict holds beside the parameters."""
        raise NotImplementedError

    def _load_extras(self, state: dict[str, Any]) -> list[str]:
        """Takes its own keys out of `state`, and returns the missing ones.

        It raises RuntimeError to refuse the state, and then no parameter is loaded either.
        """
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._follow_parameters()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: x for name, x in self._extras().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:  # type: ignore[override]
        _, _, missing, _, errors = others
        own = {k.removeprefix(prefix): x for k, x in state_dict.items() if k.startswith(prefix)}
        try:
            missing += [prefix + name for name in self._load_extras(own)]
        except RuntimeError as error:
            errors.append(f"While loading {prefix.rstrip('.') or type(self).__name__}: {error}")
            return
        super()._load_from_state_dict({prefix + k: x for k, x in own.items()}, prefix, *others)
        self._follow_parameters()
