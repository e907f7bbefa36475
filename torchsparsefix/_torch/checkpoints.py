"""The two places where `torch.utils.checkpoint` keeps the function that it will run again."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .version import find

function_modes = find("overrides._get_current_function_mode_stack")

Function = Callable[..., Any]


class Recomputation:
    """Lets `change` replace the function of each checkpoint that is taken inside `watching()`."""

    def __init__(self, change: Callable[[Function], Function]) -> None:
        self._change, self._lock, self._blocks = change, threading.Lock(), 0
        self._replaced: list[tuple[type, str, Any]] = []

    def _wrapped(self, method: Function) -> Function:
        @functools.wraps(method)
        def keep(owner: Any, function: Function, *args: Any, **options: Any) -> Any:
            return method(owner, self._change(function), *args, **options)

        return keep

    def _install(self) -> None:
        module = importlib.import_module("torch.utils.checkpoint")
        frame, node = find("utils.checkpoint._CheckpointFrame"), module.CheckpointFunction
        self._replaced = [
            (frame, "__init__", frame.__init__),
            (node, "forward", vars(node)["forward"]),
        ]
        frame.__init__ = self._wrapped(frame.__init__)
        node.forward = staticmethod(self._wrapped(node.forward))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap PyTorch's two methods for as long as any thread is in such a block."""
        with self._lock:
            if not self._blocks:
                self._install()
            self._blocks += 1
        try:
            yield
        finally:
            with self._lock:
                self._blocks -= 1
                for owner, name, method in () if self._blocks else self._replaced:
                    setattr(owner, name, method)
