"""What `torch.nn.Module` offers its subclasses only under private names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .version import find

for _method in ("_apply", "_load_from_state_dict"):
    find(f"nn.Module.{_method}")

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_HOOK_OPTIONS = (
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks_with_kwargs",
    "_is_full_backward_hook",
)


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """List the hooks that run around a module's forward and backward passes."""
    return [hook for name in _HOOKS for hook in getattr(module, name).values()]


def hand_over_hooks(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Give those hooks to a module that replaces `old`. Their handles still remove them."""
    vars(new).update({name: getattr(old, name) for name in (*_HOOKS, *_HOOK_OPTIONS)})


def replace_data(parameter: Tensor, new: Tensor) -> None:
    """Give a parameter other memory, of any shape. An optimizer that holds it still does.

    While an old graph lives, the node that adds up its gradients expects the old shape. A change of
    dtype discards that node. With the same shape it stays, since DDP's hooks are on it.
    """
    if parameter.is_inference():  # it has no version counter, so it must stay of that kind
        with torch.inference_mode():
            parameter.data = new.clone()
        return
    parameter.grad = None
    if new.shape != parameter.shape:
        other_dtype = torch.half if new.dtype is torch.float else torch.float
        parameter.data = new.new_empty(0, dtype=other_dtype)
    parameter.data = new
    torch.autograd.graph.increment_version(parameter)  # a graph that saved it must not use it


class ModuleWithIndices(torch.nn.Module):
    """A module with buffers of indices, which no cast changes and a checkpoint may resize."""

    _INDICES: tuple[str, ...] = ()  # the buffers' names
    _parked: tuple[Tensor, ...] = ()  # what they held before the module went to the meta device

    def _arrays(self) -> list[Any]:
        """Return the buffers of indices, sooner than attribute lookups would."""
        buffers = self._buffers
        return [buffers[name] for name in self._INDICES]

    def _before_load(self, state: dict[str, Any]) -> None:
        """Check this module's part of a checkpoint, edit it, and make room for it.

        Raise RuntimeError to refuse it, and then nothing of this module is loaded.
        """
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Take only the device from `fn`, which may be a cast or `to_empty`'s `empty_like`."""
        held = self._arrays()
        sources = self._parked if self._parked and held[0].is_meta else held
        super()._apply(fn, recurse)
        for name, old, source, new in zip(
            self._INDICES, held, sources, self._arrays(), strict=True
        ):
            if new is not old and not source.is_meta:
                self._buffers[name] = source.to(new.device)
        self._parked = tuple(sources) if self._arrays()[0].is_meta else ()
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:  # type: ignore[override]
        *_, errors = others
        state = {k.removeprefix(prefix): x for k, x in state_dict.items() if k.startswith(prefix)}
        try:
            self._before_load(state)
        except RuntimeError as error:
            errors.append(f"While loading {prefix.rstrip('.') or type(self).__name__}: {error}")
            return
        super()._load_from_state_dict({prefix + k: x for k, x in state.items()}, prefix, *others)
