"""Moving a layer's values, and an optimizer's state for them, from one pattern to another.

A layer does not know its optimizers, and `load_state_dict` may change its pattern at any time. So
a hook notes after each step which pattern the optimizer's state is for. If the layer has another by
the next step, and nothing has loaded or edited that state meanwhile, the state is moved to it.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._dispatch.arguments import tensors_in
from .._layouts.convert import convert
from .._layouts.elements import elements
from .._layouts.parts import BSR, CSR, Format, Parts, from_coordinates, is_sparse
from .._primitives import calls
from .._primitives.facts import VALID
from .._torch.memory import version_of
from .._torch.modules import parameter_table
from .._torch.subclass import map_instances
from .._torch.tracing import outside_the_graph, unobserved
from .buffers import Checked
from .create import owned, prepare
from .matrix import Prepared, by_rows, moved, outline

Move = Callable[[Tensor], Tensor]

# The layers that are alive, by their ids.
_LAYERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
# By optimizer and layer: the pattern at the last step, and the state's tensors with their versions.
_STEPS: "weakref.WeakKeyDictionary[Optimizer, Any]" = weakref.WeakKeyDictionary()


def chosen(mask: Tensor, old: Parts) -> Parts:
    """Return the pattern that `mask` chooses, in its blocks or else in those of `old`."""
    mask = mask.detach()
    is_dense = not (isinstance(mask, Prepared) or is_sparse(mask))
    given = by_rows(outline(prepare(mask.bool().to_sparse() if is_dense else mask)))
    block = given.block or old.block
    if given.dtype is torch.bool:
        flat = elements(given, 0)
        coords = flat.pattern.indices[:, flat.values]
        given = from_coordinates(coords, flat.values[flat.values], given.shape, VALID)
    target = Format(BSR if block else CSR, block)
    return moved(owned(convert(given, target)), old.device)


def mover(old: Parts, new: Parts) -> Move:
    """Return a function that moves values from `old`'s entries to `new`'s, and zeroes the rest."""
    size = new.values.shape
    if old.block == new.block:
        sources = calls.locate(old.pattern, query=new.pattern)
        return lambda x: calls.gather(x, sources.to(x.device))
    count = math.prod(old.values.shape)
    numbers = torch.arange(1, count + 1, device=new.device).view(old.values.shape)
    numbered = convert(old.with_values(numbers), new.format).canonical()
    sources = calls.sample(numbered.pattern, numbered.values, query=new.pattern).flatten() - 1
    return lambda x: calls.gather(x.flatten(), sources.to(x.device)).view(size)


def _moved_state(optimizer: Optimizer, values: Tensor, size: torch.Size, move: Move) -> Any:
    """Return the optimizer's state for `values`, with each tensor of their old `size` moved."""

    def follow(x: Tensor) -> Tensor:
        if x.dim() and (x.shape != size or type(x) is not Tensor):
            raise _refusal(optimizer)
        return move(x) if x.dim() else x

    if isinstance(optimizer, torch.optim.LBFGS):  # it flattens all its parameters into one state
        raise _refusal(optimizer)
    return map_instances(Tensor, follow, optimizer.state.get(values, {}))


def moved_states(layer: Any, given: Optimizer | None, move: Move) -> dict[Optimizer, Any]:
    """Return the moved state of `given`, and of each optimizer that has taken a step on `layer`.

    One that cannot follow raises here if it is `given`, and otherwise at its next step.
    """
    states, values = {}, layer.values
    for optimizer in {given, *(x for x, layers in _STEPS.items() if layer in layers)}:
        try:
            if optimizer is not None:
                _catch_up(optimizer)
                states[optimizer] = _moved_state(optimizer, values, values.shape, move)
        except RuntimeError:
            if optimizer is given:
                raise
    return states


def store_states(layer: Any, states: dict[Optimizer, Any]) -> None:
    """Give the optimizers the result of `moved_states`, once `layer` has its new pattern."""
    for optimizer, state in states.items():
        if state:
            optimizer.state[layer.values].update(state)
    for optimizer in states:
        if optimizer in _STEPS:  # a wrapper around an optimizer may take no hooks
            _note(optimizer, layer)


def _refusal(optimizer: Optimizer) -> RuntimeError:
    return RuntimeError(
        f"the state of {type(optimizer).__name__} cannot follow a SparseLinear to another pattern, "
        "since it is sharded or lacks the values' shape; make a new optimizer"
    )


def _marks(state: Any) -> list[tuple[Tensor, int | None]]:
    """List a state's tensors with their versions, which show a later load or edit."""
    return [(x, version_of(x)) for x in tensors_in(state.values()) if x.dim()]


def _note(optimizer: Optimizer, layer: Any) -> None:
    """Remember that the optimizer's state is for the pattern that the layer has now."""
    if optimizer not in _STEPS:
        _STEPS[optimizer] = weakref.WeakKeyDictionary()
        optimizer.register_step_pre_hook(_catch_up)
        optimizer.register_state_dict_pre_hook(_catch_up)
    _STEPS[optimizer][layer] = layer._checked(), _marks(optimizer.state.get(layer.values, {}))


@outside_the_graph
def _catch_up(optimizer: Optimizer, *arguments: Any) -> None:
    """Move the optimizer's state to the pattern of each layer that has changed since its step."""
    for layer, (then, marks) in list(_STEPS.get(optimizer, {}).items()):
        values = layer.values
        if not (state := optimizer.state.get(values)) or (now := layer._checked()) is then:
            continue
        is_untouched = [(id(x), n) for x, n in marks] == [(id(x), n) for x, n in _marks(state)]
        if is_untouched and marks and not _is_same(then, now):
            with unobserved():
                move = mover(moved(then.parts(), now.device), now.parts())
                state.update(_moved_state(optimizer, values, then.size, move))
        _note(optimizer, layer)


def _is_same(a: Checked, b: Checked) -> bool:
    return a.size == b.size and a.pattern.to(b.device).has_arrays_of(b.pattern)


@outside_the_graph
def _after_step(optimizer: Optimizer, *arguments: Any) -> None:
    for layer, values in _living_layers():
        # FSDP leaves a part of the values in a layer, and those fit no pattern.
        if optimizer.state.get(values) and values.shape[:1] == layer.col_indices.shape:
            _note(optimizer, layer)


def _living_layers() -> list[tuple[Any, Any]]:
    """List each layer with its parameter `values`, or with None if something has removed that."""
    layers = (reference() for reference in _LAYERS.valuerefs())
    return [(x, parameter_table(x).get("values")) for x in layers if x is not None]


def require_untied(layer: Any) -> None:
    """Raise if another layer uses the values of `layer`, since its pattern would not follow."""
    if any(x is not layer and values is layer.values for x, values in _living_layers()):
        raise RuntimeError("rewire cannot change values that are tied to another layer's")


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_post_hook(_after_step)


def follow(layer: Any) -> None:
    """Keep the state of any optimizer that trains `layer` on the right weights from now on."""
    _LAYERS[id(layer)] = layer
    _install_hook()
