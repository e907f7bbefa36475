"""Saved-tensor hooks, version counters and the dispatch modes of a selective checkpoint."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from .state import is_symbolic
from .version import find

# Returns this thread's innermost (pack, unpack) hooks, or None.
saved_hooks = functools.partial(find("_C._autograd._top_saved_tensors_default_hooks"), False)
version_of = find("Tensor._version").__get__

# The autograd function of `torch.lobpcg`. Without it, only that call's sparse gradient is lacking.
LOBPCG_NODE = getattr(sys.modules.get("torch._lobpcg"), "LOBPCGAutogradFunction", None)

_mode_count = find("_C._len_torch_dispatch_stack")
_pop_mode, _push_mode = (
    find("_C._pop_torch_dispatch_stack"),
    find("_C._push_on_torch_dispatch_stack"),
)


def is_checkpoints(hook_or_mode: Any) -> bool:
    """Return True if `torch.utils.checkpoint` defines this hook or dispatch mode."""
    return getattr(hook_or_mode, "__module__", None) == "torch.utils.checkpoint"


@contextlib.contextmanager
def without_checkpoint_cache() -> Iterator[None]:
    """Suspend the dispatch modes with which a selective checkpoint caches results.

    Other modes stay. So do those of a trace, where they only mark the nodes of the graph.
    """
    count = 0 if is_symbolic() else _mode_count()
    modes = [_pop_mode(None) for _ in range(count)][::-1]
    others = [mode for mode in modes if not is_checkpoints(mode)]
    for mode in others:
        _push_mode(mode)
    try:
        yield
    finally:
        for _ in others:
            _pop_mode(None)
        for mode in modes:
            _push_mode(mode)
