"""Lets `.backward()` store the gradient of a CSC, BSR or BSC leaf, which PyTorch cannot do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import BSC, BSR, CSC
from .._torch.state import accumulation_hooks

# How far a leaf is sought behind steps with one input, such as a transposition or a cast.
_SEARCH_DEPTH = 8


def let_leaf_accumulate(node: Any, add: Callable[[Tensor, Tensor], Tensor]) -> None:
    """If the graph behind `node` starts at such a leaf, takes over its accumulation."""
    for _ in range(_SEARCH_DEPTH):
        inputs = [earlier for earlier, _ in node.next_functions if earlier is not None]
        if len(inputs) != 1:
            break
        node = inputs[0]
    leaf = getattr(node, "variable", None)
    if leaf is None or leaf.layout not in (CSC, BSR, BSC) or "sparsefix" in node.metadata:
        return

    def accumulate(grads: tuple[Tensor | None]) -> tuple[None]:
        (grad,) = grads
        if grad is not None:
            if leaf.grad is not None:
                leaf.grad = add(leaf.grad, grad)
            else:
                leaf.grad = (grad if torch.is_grad_enabled() else grad.detach()).clone()
            for hook in accumulation_hooks(leaf):
                hook(leaf)
        return (None,)

    node.metadata["sparsefix"] = node.register_prehook(accumulate).id
