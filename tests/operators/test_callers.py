"""Each row of the grid returns the same arrays directly, in hooks and in a recomputation."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ..support.samples import COO, arrays, rebuilt, seeded
from .grid import ROWS, copy_of, grid, is_sparse, learnable, leaves, map_tensors, run

# A hook or a recomputation runs while autograd is at some node, and some of our kernels serve the
# derivative formula of that node. Each of these makes a node that saves a tensor.
NODES = {
    "mul": lambda x: x * x,
    "div": lambda x: x / x,
    "mm": lambda x: x @ x,
    "sin": torch.sin,
    "clamp": lambda x: x.clamp(min=0),
    "pow": lambda x: x**3,
    "maximum": lambda x: x.maximum(x),
    "norm": torch.linalg.vector_norm,
    "amax": torch.amax,
    "index": lambda x: x[torch.tensor([0])],
}


def _leaf():
    return torch.ones(1, 1, requires_grad=True)


def in_a_tensor_hook(job, node):
    found, y = [], node(_leaf())
    y.register_hook(lambda grad: found.append(job()))
    y.sum().backward()
    return found[0]


def in_a_node_hook(job, node):
    found, y = [], node(_leaf())
    y.grad_fn.register_hook(lambda *grads: found.append(job()))
    y.sum().backward()
    return found[0]


def in_a_recomputation(job, node, reentrant=False):
    found = []

    def forward(x):
        found.append(job())
        return node(x)

    checkpoint(forward, _leaf(), use_reentrant=reentrant).sum().backward()
    return found[1]


def in_a_reentrant_recomputation(job, node):
    return in_a_recomputation(job, node, reentrant=True)


def _on_one_pattern(arguments):
    """Give sparse operands of one shape the same entries, which random operands never have."""
    first, *others = [x for x in leaves(arguments) if is_sparse(x)] or [None]
    if not any(x.shape == first.shape for x in others):
        return None

    def twin(x):
        if not is_sparse(x) or x.shape != first.shape or x.dtype != first.dtype:
            return x
        *indices, values = arrays(copy_of(first))
        return rebuilt(first, *indices, values)

    return map_tensors(twin, arguments)


def _outcome(spelling, case, arguments, learns):
    """Return everything that can be seen of a call's result, as lists, or the type of its error."""
    try:
        with torch.enable_grad():
            result = run(spelling, case, map_tensors(learnable, arguments) if learns else arguments)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        return type(error).__name__
    return repr(
        [
            (
                (x.layout, x.dtype, x.shape, x.requires_grad, x.layout is COO and x.is_coalesced()),
                [array.resolve_conj().resolve_neg().tolist() for array in arrays(x)],
            )
            if isinstance(x, torch.Tensor)
            else x
            for x in leaves(result)
        ]
    )


def _calls(name, device, most):
    """Return descriptions and calls. Half of a sample has unsorted or repeated entries."""
    rng, tidy, untidy = seeded(name, "callers"), [], []
    for spelling, case in grid(name, "callers", device):
        is_untidy = "unsorted" in str(case) or "repeated" in str(case)
        (untidy if is_untidy else tidy).append((spelling, case))
    for group in (untidy, tidy):
        for spelling, case in rng.sample(group, min(most // 2, len(group))):
            for note, arguments in (
                ("", case.arguments),
                (" on one pattern", _on_one_pattern(case.arguments)),
            ):
                learns = spelling.kind != "out" and rng.random() < 0.25
                if arguments is not None:
                    yield (
                        f"{spelling.name}{case}{note}{', learnable' * learns}",
                        functools.partial(_outcome, spelling, case, arguments, learns),
                    )


def _assert_same_for_every_caller(name, device, most, callers):
    descriptions, calls = zip(*_calls(name, device, most), strict=True)

    def job():
        return [call() for call in calls]

    direct = job()
    assert any(outcome.startswith("[") for outcome in direct)
    for caller, node in callers:
        outcomes = zip(descriptions, caller(job, NODES[node]), direct, strict=True)
        for description, got, want in outcomes:
            assert got == want, f"{description} differs {caller.__name__} at {node}"


@pytest.mark.parametrize("name", ["add", "mul"])
def test_calls_that_most_formulas_make_are_the_same_in_a_hook_and_a_recomputation(name, device):
    callers = [(in_a_tensor_hook, "div"), (in_a_recomputation, "mul")]
    _assert_same_for_every_caller(name, device, 160, callers)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", ROWS)
def test_result_is_the_same_for_every_caller_at_every_node(name, device):
    callers = [(in_a_recomputation, node) for node in NODES]
    callers += [(in_a_tensor_hook, "mul"), (in_a_node_hook, "mul"), (in_a_node_hook, "sin")]
    callers += [(in_a_reentrant_recomputation, "mul")]
    _assert_same_for_every_caller(name, device, 24, callers)
