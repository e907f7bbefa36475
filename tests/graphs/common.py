"""A small graph, and the comparison of a program accelerated and not."""

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchsparsefix.geometric import accelerate

NODES, EDGES, WIDTH = 13, 71, 8


def edges():
    """Unsorted, with repeats and loops, and with a last node that has no edge."""
    return torch.randint(NODES - 1, (2, EDGES), generator=torch.Generator().manual_seed(0))


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def results(program, inputs):
    """The floating-point outputs of `program`, and the gradients of `inputs`."""
    torch.manual_seed(1)
    outputs = [x for x in tree_leaves(program()) if torch.is_tensor(x) and x.is_floating_point()]
    outputs = [x.to_dense() for x in outputs]
    loss = sum((x * torch.randn(x.shape)).sum() for x in outputs)
    return [x.detach() for x in outputs], torch.autograd.grad(loss, inputs, allow_unused=True)


def assert_unchanged(program, inputs, **tolerances):
    expected = results(program, inputs)
    with accelerate():
        assert_close(results(program, inputs), expected, equal_nan=True, **tolerances)


class _Sizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), options=None):
        out = function(*args, **options or {})
        for x in tree_leaves(out):
            if type(x) is torch.Tensor and x.layout is torch.strided and 0 not in x.stride():
                self.shapes.add(x.shape)
        return out


def forms_messages(program, inputs):
    """Whether the accelerated program makes a tensor with `WIDTH` numbers or more for each edge."""
    with accelerate(), _Sizes() as sizes:
        results(program, inputs)
    by_edge = [(x, size) for x in sizes.shapes for size in x if EDGES - 10 <= size <= 2 * EDGES]
    return any(shape.numel() >= size * WIDTH for shape, size in by_edge)
