"""A tensor of messages whose elements are formed only if some call needs them.

A call with a rule in `RULES` works on the formula in `Messages` and forms nothing. Any other call
gets an ordinary tensor, made by replaying the calls that were put off, and from then on the
deferred tensor only stands for that one. So writes, views and hooks act as they always did.

`__torch_function__` does not see a custom autograd function or TorchScript. For those, each
deferred tensor has a node in the autograd graph, and `__torch_dispatch__` supplies its elements.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.node import Rule, record
from .._torch.autograd import saved_hooks
from .._torch.state import hide_from_compiler, is_in_forward_mode, is_symbolic, is_tracing
from .._torch.subclass import Wrapper, leaves_of, map_instances, without_torch_function
from .._torch.top_level import as_at_top_level, is_inside_an_operator
from .messages import Messages

Function = Callable[..., Any]


def is_eager() -> bool:
    """Return True unless a tracer, a transform or forward-mode differentiation is at work."""
    return not (is_symbolic() or is_tracing() or is_in_forward_mode())


def is_ordinary(tensor: object) -> bool:
    """Return True for a strided tensor of no subclass that could change what a call does."""
    is_exact = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
    return is_exact and tensor.layout is torch.strided and not tensor.is_nested  # type: ignore[attr-defined]


def is_valid(index: Tensor, count: int, device: torch.device) -> bool:
    """Return True for an ordinary vector of positions below `count`, which is not empty."""
    is_vector = is_ordinary(index) and index.dim() == 1 and index.device == device
    if not (is_vector and index.dtype in (torch.int32, torch.int64) and index.numel()):
        return False
    lowest, highest = index.aminmax()
    return int(lowest) >= 0 and int(highest) < count


class Deferred(Wrapper):
    """Stands for a tensor of messages. Its own calls run without ``__torch_function__``."""

    messages: Messages | None  # None once the elements are formed
    _replay: Callable[[], Tensor] | None
    _elements: Tensor
    _parents: "tuple[Deferred, ...]"  # those that the replay reads
    _derived: "list[weakref.ref[Deferred]]"  # those whose replay reads this one
    _modes: tuple[bool, bool, Any]  # what `_modes()` gave when it was made
    _node: Any  # its `grad_fn`, unless a custom function has written to it since
    _history: Any  # the `grad_fn` that the elements had when `_node` last described them
    _layer: "weakref.ref[Any]"  # the one that gathered the rows
    _skips_elements = True  # whether `_node` still leads straight to the formula's operands
    _may_be_saved = False  # whether it has been used inside a checkpoint
    _is_bypassed = False  # whether some gradient will reach the nodes' rows without passing here

    @staticmethod
    def of(messages: Messages, replay: Callable[[], Tensor], *parents: "Deferred") -> "Deferred":
        out: Deferred = record(_LINK, *messages.operands, messages)
        out.messages, out._replay, out._parents, out._derived = messages, replay, parents, []
        out._modes, out._node = _modes(), out.grad_fn
        for parent in parents:
            parent._derived.append(weakref.ref(out))
            out._layer = parent._layer
        return out

    def formed(self) -> Tensor:
        """Return the ordinary tensor that this one stands for."""
        if self._skips_elements and is_inside_an_operator():  # which has taken the node already
            self.mark_bypassed()
        self._may_be_saved |= saved_hooks() not in (None, self._modes[2])
        self._form()
        if self.grad_fn is not self._node:  # a custom function has marked it as written to
            with _restored(*self._modes):
                self._elements, self._node = record(_ADOPT, self, [self._elements]), self.grad_fn
            self._history = self._elements.grad_fn
        self.follow_writes()
        return self._elements

    def _form(self) -> None:
        for parent in self._parents:
            parent._form()
        if self._replay is None:
            return
        with _restored(*self._modes):
            self._elements = self._replay()
        self._replay, self.messages, self._parents = None, None, ()
        self._history = self._elements.grad_fn
        for derived in self._derived:  # before anything can write to these elements
            if (tensor := derived()) is not None:
                tensor._form()

    def follow_writes(self) -> None:
        """Make this tensor's node lead to the elements, if autograd has recorded a write there."""
        if self._elements.grad_fn is self._history:
            return
        if is_inside_an_operator():  # which has taken the old node already
            raise RuntimeError(
                "under geometric.accelerate(), messages that were written to through a view cannot "
                "go straight to a custom autograd function or TorchScript; pass `messages.clone()`"
            )
        self._lead_to_elements()

    def _lead_to_elements(self) -> None:
        with _restored(True, False, None):
            record(_FOLLOW, self, self._elements)
        self._node, self._history = self.grad_fn, self._elements.grad_fn
        self._skips_elements = False

    def watch(self) -> None:
        """Make the gradient that a custom function gives pass the hooks on the elements.

        This counts as a write, which would spoil a checkpoint that has saved the tensor. So it
        waits for a hook, and spares such a tensor.
        """
        self.formed()
        if self._skips_elements and self.requires_grad and not self._may_be_saved:
            self._lead_to_elements()
        for derived in self._derived:
            if (tensor := derived()) is not None:
                tensor.watch()

    def formula(self) -> Messages | None:
        """Return the messages, if working on them now is the same as working on the elements."""
        is_current = self._modes == _modes() and self.grad_fn is self._node and is_eager()
        return self.messages if is_current else None

    def is_kept(self) -> bool:
        """Return True if the layer stores this tensor or a parent, and may want its gradient."""
        if not self.requires_grad or (layer := self._layer()) is None:
            return False
        for attribute in vars(layer).values():
            items = attribute.values() if isinstance(attribute, dict) else attribute
            if attribute is self or (
                isinstance(attribute, dict | list | tuple) and any(x is self for x in items)
            ):
                return True
        return any(parent.is_kept() for parent in self._parents)

    def mark_bypassed(self) -> None:
        """Note that a result was computed from the formula."""
        self._is_bypassed = self.requires_grad
        for parent in self._parents:
            parent.mark_bypassed()

    @classmethod
    @hide_from_compiler
    def __torch_function__(
        cls, function: Function, types: Any, args: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options = options or {}
        with without_torch_function():
            if function in _OUTLINE and args and isinstance(args[0], Tensor):
                if all(x.messages for x in args if isinstance(x, Deferred)):
                    return _outline(function, *args, **options)
            elif function in RULES and "out" not in options:
                result = RULES[function](function, *args, **options)
                if result is not None:
                    return result
            elif function in _GRADIENT_READERS:
                place = _GRADIENT_READERS[function]
                _require_gradients(args[place] if isinstance(place, int) else options.get(place))
                if place == 0 and not is_inside_an_operator():
                    args[0].watch()
            given = [x for x in leaves_of((args, options)) if isinstance(x, Deferred)]
            args, options = _all_formed((args, options))
        result = function(*args, **options)
        with without_torch_function():
            for tensor in given:
                if not torch.is_grad_enabled():  # any write gives a view a new `grad_fn`
                    tensor._history = tensor._elements.grad_fn
                tensor.follow_writes()
        if given and result is given[0]._elements and is_inside_an_operator():
            return given[0]  # a custom function must return the tensor that it writes to
        return result

    @classmethod
    @hide_from_compiler
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Function, types: Any, args: Sequence[Any] = (), options: Any = None
    ) -> Any:
        with without_torch_function():
            args, options = _all_formed((args, options or {}))
        return function(*args, **options)


def _all_formed(arguments: Any) -> Any:
    """Form the deferred tensors. A size must not become a tuple, which `new` would take as data."""
    return map_instances(Deferred, Deferred.formed, arguments, lambda x: type(x) is torch.Size)


def _modes() -> tuple[bool, bool, Any]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), saved_hooks()


@contextlib.contextmanager
def _restored(is_grad_enabled: bool, is_inference: bool, hooks: Any) -> Iterator[None]:
    """Go back to the modes in which a call was put off.

    Saved-tensor hooks that were entered since must not see the call: a checkpoint would expect to
    see it again when it recomputes.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(as_at_top_level(is_grad_enabled, is_inference))
        if saved_hooks() not in (None, hooks):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_detach, _detach))
        yield


def _detach(tensor: Tensor) -> Tensor:
    return tensor.detach()


# The calls that ask for a tensor's gradient, with the position or name of that argument.
_GRADIENT_READERS: dict[Function, int | str] = {
    Tensor.retain_grad: 0,
    Tensor.register_hook: 0,
    torch.autograd.grad: 1,
    torch.autograd.backward: "inputs",
    Tensor.backward: "inputs",
}


def _require_gradients(tensors: Any) -> None:
    if any(isinstance(x, Deferred) and x._is_bypassed for x in leaves_of(tensors)):
        raise RuntimeError(
            "geometric.accelerate() has used these messages without forming them, so they get no "
            "gradient; call retain_grad() on them inside message(), before their first use"
        )


def _link(ctx: Any, *args: Any) -> Tensor:
    ctx.messages = messages = args[-1]
    return Deferred(messages.shape, messages.dtype, messages.tables[0].device)


def _link_gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """Differentiate the formula, through aliases, since a factor may depend on a table."""
    is_nested = torch.is_grad_enabled()
    with torch.enable_grad():
        operands = [x.view_as(x) for x in ctx.messages.operands]
        elements = ctx.messages.with_operands(operands).elements()
    wanted = [x for x in operands if x.requires_grad]
    found = iter(torch.autograd.grad(elements, wanted, grad, create_graph=is_nested))
    return [next(found) if x.requires_grad else None for x in operands]


def _follow(ctx: Any, deferred: Tensor, elements: Tensor) -> Tensor:
    ctx.mark_dirty(deferred)
    return deferred


_FOLLOW = Rule(_follow, lambda ctx, grad: (None, grad))
_LINK = Rule(_link, _link_gradients, calls_autograd=True)
_ADOPT = Rule(lambda ctx, deferred, elements: elements[0].detach(), lambda ctx, grad: (grad,))


def gather(layer: Any, source: Tensor, index: Tensor, dim: int) -> Tensor:
    """Put off ``source.index_select(dim, index)``, for valid indices."""
    messages = Messages.gathered(source, index, dim)
    (table,), (copy,) = messages.tables, messages.indices
    with without_torch_function():
        out = Deferred.of(messages, lambda: messages.from_rows(table).index_select(dim, copy))
    out._layer = weakref.ref(layer)
    return out


# By torch function: a rule that takes the function and its arguments, and returns the result, or
# None to have the elements formed. ``rules.py`` fills it.
RULES: dict[Function, Function] = {}

# Calls that read no element of their tensors, but only shapes, dtypes and devices.
_OUTLINE = {
    *(getattr(Tensor, x).__get__ for x in ("shape", "ndim", "dtype", "device", "layout")),
    *(getattr(Tensor, f"is_{x}").__get__ for x in ("cpu", "cuda", "meta", "sparse", "nested")),
    *(getattr(Tensor, f"new_{x}") for x in ("zeros", "ones", "empty", "full")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.requires_grad.__get__),  # type: ignore[attr-defined]
    *(Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex, torch.is_complex),
}


def stand_in(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor of the same shape, dtype and device, on a single element."""
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _outline(function: Function, first: Tensor, *args: Any, **options: Any) -> Any:
    if isinstance(first, Deferred) and function.__name__.startswith("new_"):
        first = stand_in(first)
    return function(first, *args, **options)
