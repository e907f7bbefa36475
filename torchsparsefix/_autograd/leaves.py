"""Storing the gradient of a CSC, BSR or BSC leaf in `.backward()`, which PyTorch cannot do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._layouts.parts import BSC, BSR, CSC
from .._torch.state import accumulation_hooks

# How far a leaf is sought behind steps with one input, such as a transposition or a cast.
_SEARCH_DEPTH = 8


def let_leaf_accumulate(node: Any, add: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Take over the accumulation of such a leaf, if the graph behind `node` starts at one."""
    for _ in range(_SEARCH_DEPTH):
        inputs = [earlier for earlier, _ in node.next_functions if earlier is not None]
        if len(inputs) != 1:
            break
        node = inputs[0]
    leaf = getattr(node, "variable", None)
    if leaf is None or leaf.layout not in (CSC, BSR, BSC) or "sparsefix" in node.metadata:
        return

    def accumulate(grads: tuple[Tensor | None]) -> tuple[Tensor | None]:
        (grad,), earlier = grads, leaf.grad
        if grad is None:
            return grads
        if grad.layout is torch.strided:  # from PyTorch's own formula, and it can store this
            if earlier is not None and earlier.layout is not torch.strided:
                leaf.grad = None
                return (grad + earlier.to_dense(),)
            return grads
        if earlier is None:
            leaf.grad = (grad if torch.is_grad_enabled() else grad.detach()).clone()
        elif earlier.layout is torch.strided:
            earlier.add_(grad.to_dense())
        else:
            leaf.grad = add(earlier, grad)
        for hook in accumulation_hooks(leaf):
            hook(leaf)
        return (None,)

    node.metadata["sparsefix"] = node.register_prehook(accumulate).id
