"""Gives PyTorch Geometric's layers deferred tensors for their ``x_j`` and ``x_i``.

`MessagePassing.propagate`, `edge_updater` and the modules that are generated for each layer all
gather rows through one method, which compiled and scripted layers do not reach. Replacing that
method serves the layers that exist already, and leaves those two as they were. The softmax
over each node's edges, which all attention layers share, is replaced too.
"""

import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._primitives import backends
from .._torch.state import hide_from_compiler
from . import deferred, narrow, rules  # noqa: F401  (importing the rules registers them)

Method = Callable[..., Tensor]

GATHER, LIFT = "_index_select_safe", "_lift"
# The hooks that are handed messages, or the rows that they are made of.
_HOOKS = [
    f"_{step}_forward_{kind}"
    for step in ("message", "aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
]
# The functions that are relied on, each with its parameters and some names that it uses.
_EXPECTED = {
    "nn.MessagePassing.__init__": (None, f"_explain node_dim {' '.join(_HOOKS)}"),
    "nn.MessagePassing._index_select": ("self src index", f"{GATHER} is_scripting is_compiling"),
    f"nn.MessagePassing.{GATHER}": ("self src index", "index_select node_dim"),
    f"nn.MessagePassing.{LIFT}": ("self src edge_index dim", "index_select _index_select"),
    "utils.softmax": ("src index ptr num_nodes dim", "scatter exp"),
}
_DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16


class limits:
    """Below these sizes, PyTorch Geometric's own code is faster."""

    # The nodes' rows are copied, so that a later write cannot reach the messages. That costs as
    # much as this many edges do.
    edges_per_node = 0.5
    elements = 3 << 17  # the remaining edges, times the width
    width = 8
    narrow_edges = 1 << 14


class _State:
    lock = threading.Lock()
    replaced: list[tuple[Any, str, Method]] = []  # each owner, name and original function
    has_warned = False


def _is_observed(layer: Any) -> bool:
    """Return True if a hook or an explanation looks at the layer's messages."""
    return bool(layer.explain) or any(getattr(layer, name, True) for name in _HOOKS)


def _is_worth_deferring(source: Tensor, index: Tensor, dim: int) -> bool:
    if not (deferred.is_ordinary(source) and -source.dim() <= dim < source.dim()):
        return False
    nodes, edges = source.shape[dim], index.numel()
    width = source.numel() // max(nodes, 1)
    return (
        (edges - limits.edges_per_node * nodes) * width >= limits.elements
        and width >= max(limits.width, 2)
        and source.dtype in _DTYPES
        and (backends.is_route_forced() if backends.has_gpu_routes(source) else source.is_cpu)
    )


def _is_narrow(rows: Tensor, index: Tensor, dim: int) -> bool:
    is_large = deferred.is_ordinary(index) and index.numel() >= limits.narrow_edges
    return is_large and narrow.serves(rows, index, dim)


def _deferring(theirs: Method, index_class: Any) -> Method:
    @hide_from_compiler
    def gather(self: Any, src: Tensor, index: Any) -> Tensor:
        if deferred.is_eager():
            dim, rows = (
                self.node_dim,
                index.as_tensor() if isinstance(index, index_class) else index,
            )
            defers = _is_worth_deferring(src, rows, dim)
            is_ours = (defers or _is_narrow(src, rows, dim)) and not _is_observed(self)
            if is_ours and deferred.is_valid(rows, src.shape[dim], src.device):
                return (
                    deferred.gather(self, src, rows, dim % src.dim())
                    if defers
                    else narrow.take(src, rows)
                )
        return theirs(self, src, index)  # whose error says what is wrong with an index

    return gather


def _normalising(theirs: Method) -> Method:
    @functools.wraps(theirs)
    def softmax(
        src: Tensor, index: Any = None, ptr: Any = None, num_nodes: Any = None, dim: int = 0
    ) -> Tensor:
        # A module that imports this function keeps it after the acceleration has been undone.
        is_ours = not torch.compiler.is_compiling() and _State.replaced and deferred.is_eager()
        if is_ours and ptr is None and _is_narrow(src, index, dim) and index.shape == src.shape[:1]:
            nodes = int(index.max()) + 1 if num_nodes is None else num_nodes
            if deferred.is_valid(index, nodes, src.device):
                return narrow.softmax(src, index, nodes)
        return theirs(src, index, ptr, num_nodes, dim)

    softmax.__prepare_scriptable__ = lambda: theirs  # type: ignore[attr-defined]
    return softmax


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


def _difference(package: Any) -> str | None:
    """Say how PyTorch Geometric differs from what is relied on here, if it does."""
    for path, (parameters, uses) in _EXPECTED.items():
        function = functools.reduce(
            lambda x, name: getattr(x, name, None), path.split("."), package
        )
        if not inspect.isfunction(function):
            return f"{path} is missing"
        has_parameters = parameters in (None, " ".join(inspect.signature(function).parameters))
        if not (has_parameters and {*uses.split()} <= {*function.__code__.co_names}):
            return f"{path} works otherwise"
    return None


def _replace(owner: Any, name: str, ours: Method) -> None:
    _State.replaced.append((owner, name, vars(owner)[name]))
    setattr(owner, name, ours)


def install() -> bool:
    """Make the layers defer their messages. Return True if this call changed anything."""
    import torch_geometric as package

    with _State.lock:
        if _State.replaced:
            return False
        if difference := _difference(package):
            if not _State.has_warned:
                _State.has_warned = True
                warnings.warn(
                    f"torchsparsefix does not accelerate PyTorch Geometric {package.__version__}, "
                    f"whose {difference}. Its layers run unchanged.",
                    stacklevel=3,
                )
            return False
        base, theirs = package.nn.MessagePassing, package.utils.softmax
        _replace(base, GATHER, _deferring(vars(base)[GATHER], getattr(package, "Index", ())))
        _replace(base, LIFT, _lifting(vars(base)[LIFT]))
        ours = _normalising(theirs)
        for module in list(sys.modules.values()):  # each has imported the function by name
            if type(module) is ModuleType and vars(module).get("softmax") is theirs:
                _replace(module, "softmax", ours)
        return True


def uninstall() -> None:
    """Give PyTorch Geometric its own functions back."""
    with _State.lock:
        while _State.replaced:
            setattr(*_State.replaced.pop())
