"""A checkpoint that is taken in `sparse_mode()` recomputes in it, wherever backward runs."""

import contextlib
import threading

import pytest
import torch
from torch.utils import checkpoint as checkpoints
from torch.utils.checkpoint import checkpoint

from torchsparsefix import sparse_mode

DENSE = torch.tensor([[1.0, 0.0], [2.0, 3.0]])
X = torch.tensor([[1.0, 2.0], [10.0, 20.0]])


def operands():
    return DENSE.to_sparse().requires_grad_(), X.clone().requires_grad_()


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("around_backward", [sparse_mode, contextlib.nullcontext])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_the_gradient_is_the_modes(use_reentrant, around_backward, is_nested):
    def checkpointed(function):
        return lambda *args: checkpoint(function, *args, use_reentrant=use_reentrant)

    a, x = operands()
    step = checkpointed(torch.matmul)
    with sparse_mode():
        loss = (checkpointed(step) if is_nested else step)(a, x).sum()
    with around_backward():
        loss.backward()
    assert a.grad.is_sparse and a.grad.coalesce().values().tolist() == [3, 3, 30]
    assert x.grad.tolist() == [[3, 3], [3, 3]]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_in_another_thread_is_left_alone(use_reentrant):
    a, x = operands()

    def step():
        checkpoint(torch.matmul, a, x, use_reentrant=use_reentrant).sum().backward()

    with sparse_mode():
        thread = threading.Thread(target=step)
        thread.start()
        thread.join()
    assert a.grad.to_dense().tolist() == [[3, 30], [3, 30]]


def test_pytorchs_methods_are_back_after_the_block():
    def methods():
        return checkpoints._CheckpointFrame.__init__, vars(checkpoints.CheckpointFunction)[
            "forward"
        ]

    before = methods()
    with pytest.raises(KeyError), sparse_mode():
        with sparse_mode():
            pass
        assert methods() != before
        raise KeyError
    assert methods() == before
