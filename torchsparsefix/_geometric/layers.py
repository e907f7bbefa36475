"""Gives PyTorch Geometric's layers deferred tensors for their ``x_j`` and ``x_i``.

`MessagePassing.propagate`, `edge_updater` and the modules that are generated for each layer all
gather rows through one method, which compiled and scripted layers do not reach. Replacing that
method serves the layers that exist already, and leaves those two as they were.
"""

import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._primitives import backends
from .._torch.state import hide_from_compiler
from . import deferred, rules  # noqa: F401  (importing the rules registers them)

Method = Callable[..., Tensor]

GATHER, LIFT = "_index_select_safe", "_lift"
# The methods that are relied on, each with its parameters and some names that it uses.
_EXPECTED = {
    GATHER: ("self src index", "index_select node_dim"),
    LIFT: ("self src edge_index dim", "index_select _index_select"),
    "_index_select": ("self src index", f"{GATHER} is_scripting is_compiling"),
}
# The hooks that are handed messages, or the rows that they are made of.
_HOOKS = [
    f"_{step}_forward_{kind}"
    for step in ("message", "aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
]
_DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16


class limits:
    """Below these sizes, forming the messages is faster than putting them off."""

    elements = 1 << 18  # edges times width
    width = 8
    edges_per_node = 0.5  # the rows are copied, so that a later write cannot reach the messages


class _State:
    lock = threading.Lock()
    replaced: list[tuple[type, str, Method]] = []  # PyTorch Geometric's own methods
    has_warned = False


def _is_observed(layer: Any) -> bool:
    """Return True if a hook or an explanation looks at the layer's messages."""
    return bool(layer.explain) or any(getattr(layer, name, True) for name in _HOOKS)


def _is_worth_deferring(layer: Any, source: Tensor, index: Tensor) -> bool:
    if not (deferred.is_eager() and deferred.is_ordinary(source)):
        return False
    if not -source.dim() <= layer.node_dim < source.dim():
        return False
    nodes, edges = source.shape[layer.node_dim], index.numel()
    width = source.numel() // max(nodes, 1)
    return (
        edges * width >= max(limits.elements, 1)
        and width >= max(limits.width, 2)
        and edges >= limits.edges_per_node * nodes
        and source.dtype in _DTYPES
        and (backends.is_route_forced() if backends.is_gpu(source) else source.is_cpu)
        and not _is_observed(layer)
    )


def _deferring(theirs: Method, index_class: Any) -> Method:
    @hide_from_compiler
    def gather(self: Any, src: Tensor, index: Any) -> Tensor:
        if _is_worth_deferring(self, src, index):
            rows = index.as_tensor() if isinstance(index, index_class) else index
            if deferred.is_valid(rows, src.shape[self.node_dim], src.device):
                return deferred.gather(src, rows, self.node_dim % src.dim())
        return theirs(self, src, index)  # whose error says what is wrong with an index

    return gather


class _Source(NamedTuple):
    """Takes the place of the nodes' rows, and has the layer gather them."""

    layer: Any
    rows: Tensor

    def index_select(self, dim: int, index: Tensor) -> Any:
        return getattr(self.layer, GATHER)(self.rows, index)


def _lifting(theirs: Method) -> Method:
    """Reach the layers that have no generated module, which gather directly for a sparse matrix."""

    def lift(self: Any, src: Tensor, edge_index: Any, dim: int) -> Tensor:
        is_list = isinstance(edge_index, Tensor) and edge_index.layout is torch.strided
        is_direct = not (is_list or torch.compiler.is_compiling())
        return theirs(self, _Source(self, src) if is_direct else src, edge_index, dim)

    return lift


def _difference(base: Any) -> str | None:
    """Say how `MessagePassing` differs from what is relied on here, if it does."""
    for name, (parameters, uses) in _EXPECTED.items():
        if not inspect.isfunction(method := vars(base).get(name)):
            return f"MessagePassing lacks {name}"
        has_parameters = [*inspect.signature(method).parameters] == parameters.split()
        if not (has_parameters and {*uses.split()} <= {*method.__code__.co_names}):
            return f"MessagePassing.{name} works otherwise"
    lacking = {*_HOOKS, "_explain", "node_dim"} - {*base.__init__.__code__.co_names}
    return f"MessagePassing lacks {min(lacking)}" if lacking else None


def install() -> bool:
    """Make the layers defer their messages. Return True if this call changed anything."""
    import torch_geometric

    base = torch_geometric.nn.MessagePassing
    with _State.lock:
        if _State.replaced:
            return False
        if difference := _difference(base):
            if not _State.has_warned:
                _State.has_warned = True
                warnings.warn(
                    f"torchsparsefix does not accelerate PyTorch Geometric "
                    f"{torch_geometric.__version__}, whose {difference}. Its layers run unchanged.",
                    stacklevel=3,
                )
            return False
        _State.replaced = [(base, name, vars(base)[name]) for name in (GATHER, LIFT)]
        setattr(base, GATHER, _deferring(vars(base)[GATHER], getattr(torch_geometric, "Index", ())))
        setattr(base, LIFT, _lifting(vars(base)[LIFT]))
        return True


def uninstall() -> None:
    """Give the layers their own methods back."""
    with _State.lock:
        while _State.replaced:
            setattr(*_State.replaced.pop())
