"""Each row of the grid on a huge shape with few entries, in a process with little memory.

Forward and backward either work, or are refused in our own words. An allocator's error means that
something asked for the dense matrix.
"""

import collections
import contextlib
import functools
import itertools
import re
import resource
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from torchsparsefix import ops, prepare, sparse_mode

from ..support.isolation import Death, isolated
from ..support.samples import COO, arrays, seeded
from .enlarged import enlargements
from .grid import ROWS, grid, is_sparse, learnable, leaves, map_tensors, run
from .spellings import outside_the_mode

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(sys.platform != "linux", reason="the cap is set from /proc"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="autograd's GPU threads forbid a fork"),
]

ROOM = 1 << 30
HUGE = 10_000  # a 4 x 6 matrix then has 2.4 billion elements
VAST = 150_000_000  # and then not even a vector fits, so this is for COO alone
LARGEST_ARRAY = 5_000_000  # in elements, of an operand or a result

OUT_OF_MEMORY = re.compile("allocate|bad_alloc|MemoryError|overflow")
OUR_REFUSAL = re.compile(r"sparse_mode|to_dense\(\)|fewer than 2\^63 positions")

# Outside the mode, PyTorch's formula gives the sparse factor of these a dense gradient. That is a
# right answer on stock, so it stays, with a warning (docs/semantics.md).
KEEP_STOCKS_DENSE_GRADIENT = {"mm", "mv", "bmm", "addmm", "addmv"}
KEEP_STOCKS_DENSE_GRADIENT |= {
    "matmul",
    "reflected_matmul",
    "linear",
    "multi_dot",
    "triangular_solve",
}
KEEP_STOCKS_DENSE_GRADIENT |= {"attention"}  # outside the mode, PyTorch forms the dense scores
NEVER_HUGE = {
    "sparse_mask": "its dense operand has the shape of the mask",
    "unbind": "its result is a tensor for each line",
    **dict.fromkeys(["solve", "solve_ex", "spsolve"], "a matrix with few entries is singular"),
    "to_dense": "its result is the dense matrix",
    "embedding_gradient": "its operands are dense, and its result is as wide as they are",
}


def _prepared(tensor):
    if not is_sparse(tensor) or tensor.dim() != 2 or tensor.dense_dim():
        return learnable(tensor)
    matrix = prepare(tensor)
    return matrix.with_values(learnable(matrix.values()))


class Way(NamedTuple):
    name: str
    operand: object  # makes an operand from a constant tensor
    context: object = contextlib.nullcontext
    scale: int = HUGE


WAYS = [
    Way("learnable, plain", learnable),
    Way("learnable, in the mode", learnable, sparse_mode),
    Way("learnable, prepared", _prepared),
    Way("learnable, prepared, in the mode", _prepared, sparse_mode),
    Way("constant", lambda tensor: tensor),
    Way("constant, vast", lambda tensor: tensor, scale=VAST),
]


def _tensors(value):
    return [x for x in leaves(value) if isinstance(x, torch.Tensor)]


def _elements(value):
    """Count the elements of all the arrays that the tensors store."""
    return sum(array.numel() for x in _tensors(value) for array in arrays(x))


def _backward(result):
    """Use a result as a model would, so that it is handed a gradient no larger than itself."""
    for x in _tensors(result):
        if not x.requires_grad:
            continue
        if is_sparse(x) and x.dim() == 2 and not x.dense_dim():
            x = torch.sparse.mm(x, torch.ones(x.shape[1], 2, dtype=x.dtype))
        x.backward(x.detach(), retain_graph=True)


def _validate(result):
    for x in filter(is_sparse, _tensors(result)):
        ops.coalesce(x.detach())


def _attempt(way, spelling, case, arguments, then=_backward):
    """Return the result and None, or None and the error as text."""
    try:
        with way.context():
            result = run(spelling, case, map_tensors(way.operand, arguments))
        then(result)
    except (RuntimeError, IndexError, TypeError, ValueError, MemoryError) as error:
        return None, f"{type(error).__name__}: {str(error).partition(chr(10))[0][:300]}"
    return result, None


def _fitting(way, spelling, case):
    """Return an enlargement that the call takes, and whose operands and result will fit.

    Their sizes are polynomials in the scale, which three small scales determine.
    """
    constant = way._replace(operand=lambda tensor: tensor, context=sparse_mode)
    for enlarge in enlargements(case.arguments):
        sizes = []
        for scale in (4, 8, 12):
            arguments = enlarge(scale)
            result, error = _attempt(constant, spelling, case, arguments, then=_validate)
            if error and not OUR_REFUSAL.search(error):
                break
            sizes.append(_elements([arguments, result]))
        else:
            a, b, c = sizes
            steps = way.scale // 4
            size = a + abs(b - a) * steps + abs(c - 2 * b + a) * steps**2 // 2
            is_matrix = any(x.numel() >= 20 * 12**2 for x in _tensors([arguments, result]))
            if size <= LARGEST_ARRAY and is_matrix:
                return enlarge
    return None


@functools.cache
def _cap_memory():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + ROOM, used + ROOM))


def _verdict(trial):
    """Return "works", "refused", or what is wrong."""
    _cap_memory()
    way, spelling, case, enlarge = trial
    _, error = _attempt(way, spelling, case, enlarge(way.scale))
    if error is None:
        return "works"
    if OUR_REFUSAL.search(error) and way.context is not sparse_mode:
        return "refused"
    _, error_when_small = _attempt(way, spelling, case, enlarge(4))
    return "refused" if error_when_small and not OUT_OF_MEMORY.search(error) else error


def _applies(name, way, spelling, case):
    operands = _tensors(case.arguments)
    sparse = list(filter(is_sparse, operands))
    if sparse and not any(x.sparse_dim() > 1 and x.numel() >= 24 for x in sparse):
        return False
    if not way.name.startswith("learnable"):
        return way.scale == HUGE or {x.layout for x in sparse} == {COO}
    if spelling.kind == "out" or not any(x.is_floating_point() for x in operands):
        return False
    if way.operand is _prepared and not any(x.dim() == 2 and not x.dense_dim() for x in sparse):
        return False
    is_ours = spelling.kind == "direct" or (spelling.kind == "mode" and way is not WAYS[0])
    if name in KEEP_STOCKS_DENSE_GRADIENT and not is_ours:
        return False
    return spelling.kind == "mode" or way.context is not sparse_mode


def _trials(name, most):
    """Return up to `most` cases that fit for each way, spread evenly over spellings and layouts."""
    cases = list(grid(name, "huge", "cpu"))
    seeded(name, "huge").shuffle(cases)
    for way in WAYS:
        seen, ranked = collections.Counter(), []
        for spelling, case in cases:
            if _applies(name, way, spelling, case):
                key = spelling.name, *(x.layout for x in _tensors(case.arguments))
                seen[key] += 1
                if way.name.startswith("learnable"):  # the way decides about the mode
                    spelling = outside_the_mode(spelling)
                ranked.append((seen[key], (way, spelling, case)))
        ranked.sort(key=lambda pair: pair[0])
        trials = ((*trial, _fitting(*trial)) for _, trial in ranked[: 8 * most])
        yield from itertools.islice((trial for trial in trials if trial[-1]), most)


@pytest.fixture(scope="module", autouse=True)
def _lazy_imports_done():
    """Let `backward` import what it needs once, and not in every child."""
    _backward(torch.ones(1, requires_grad=True))


@pytest.mark.sampled(16)
@pytest.mark.parametrize("name", [name for name in ROWS if name not in NEVER_HUGE])
def test_call_works_or_is_refused_in_our_words(name):
    trials = list(_trials(name, most=8))
    assert trials, "no case of this row can be enlarged"
    verdicts = [x.cause if isinstance(x, Death) else x for x in isolated(_verdict, trials)]
    faults = [
        f"{way.name}: {spelling.name}{case}: {verdict}"
        for (way, spelling, case, _), verdict in zip(trials, verdicts, strict=True)
        if verdict not in ("works", "refused")
    ]
    assert not faults, "\n".join(faults)
