"""The conformance grid along a GPU's routes, with gradients, with and without our library.

Stock's CPU kernels stand in for its CUDA ones, and ours for ours.
"""

import itertools

import pytest
import torch

from torchsparsefix import ops
from torchsparsefix._dispatch.record import OPERATORS
from torchsparsefix._primitives import backends

from ..operators.grid import ROWS, assert_values, grid
from ..support.samples import COO, Sample, arrays, dense_of, entries, rebuilt
from .dtypes import Guard, LackedByCuda

pytestmark = [
    pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="MKL plays cuSPARSE"),
    pytest.mark.filterwarnings("ignore:torchsparsefix runs without", "ignore:log1p_backward"),
]

LIBRARIES = {"with the library": None, "without it": "it is switched off"}
# Dense CUDA tensors have no half-precision `angle` either, and no integer `multi_dot`.
LACKED_BY_DENSE_TOO = ("angle", "multi_dot")


@pytest.fixture(scope="module")
def guard():
    guard = Guard()
    yield guard
    guard.library.close()


def _copy(x):
    if not isinstance(x, torch.Tensor):
        return x
    copies = [array.resolve_conj().resolve_neg().contiguous().clone() for array in arrays(x)]
    return copies[0] if x.layout is torch.strided else rebuilt(x, *copies)


def _first(result):
    result = torch.tensor(result) if isinstance(result, bool) else result
    return result[0] if isinstance(result, tuple) else result


def _values(spelling, case):
    arguments, options = case.arguments, dict(case.options)
    if spelling.kind == "in place":
        arguments[0] = _copy(arguments[0])
    elif spelling.kind == "out":
        dtype = arguments[0].dtype if isinstance(case.want, str) else case.want.dtype
        layout = torch.strided if case.stored is None else COO
        options["out"] = torch.empty(0, dtype=dtype, layout=layout)
    return _first(spelling.call(*arguments, **options))


def _gradients(spelling, case, is_dense):
    """Return the gradients at the stored entries. A sparse result is handed a dense one, or not."""
    arguments, leaves = case.arguments, []
    for slot, x in enumerate(case.operands):
        if isinstance(x, Sample) and x.tensor.dtype in (
            torch.float32,
            torch.float64,
            torch.cdouble,
        ):
            arguments[slot] = x.tensor.detach().requires_grad_()
            leaves.append((arguments[slot], x))
    result = _first(spelling.call(*arguments, **case.options)) if leaves else None
    if not (isinstance(result, torch.Tensor) and result.requires_grad):
        return []
    weights = (torch.arange(result.numel()) % 3 + 1).to(result.dtype).view(result.shape)
    result = result if is_dense else ops.to_dense(result)
    grads = torch.autograd.grad(result, [x for x, _ in leaves], weights, allow_unused=True)
    return [
        torch.zeros_like(x.dense) if grad is None else _where_stored(dense_of(grad), x)
        for grad, (_, x) in zip(grads, leaves, strict=True)
    ]


def _where_stored(dense, sample):
    return dense if sample.stored is None else dense.where(sample.stored, 0)


def _has_disorder(case, kinds):
    samples = [x for x in case.operands if isinstance(x, Sample)]
    compressed = [x for x in samples if x.tensor.layout not in (COO, torch.strided)]
    return any(kind in x.description for x in compressed for kind in kinds)


def _is_outside_the_trust(name, case):
    """Return True for the disorder that docs/cuda.md says a GPU does not look for."""
    is_product = name in ("mm", "sparse_mm") and case.stored is not None
    if is_product or name.startswith("to_sparse"):
        return _has_disorder(case, ["unsorted", "repeated"])
    is_mapped = OPERATORS[name].family == "unary" or name in ("cast", "sum", "sparse_mask")
    return is_mapped and _has_disorder(case, ["repeated"])


def _outcome(call, *arguments):
    try:
        return call(*arguments)
    except (RuntimeError, IndexError, ValueError) as error:
        return error


def _on_the_cpu(spelling, case):
    """Return the result or the error, and by `is_dense` the gradients that the CPU can form."""
    result, gradients = _outcome(_values, spelling, case), {}
    is_written = spelling.kind in ("in place", "out")
    if not (isinstance(result, Exception) or is_written or _has_disorder(case, ["repeated"])):
        for is_dense in (False, True)[: 1 + (case.stored is not None)]:
            gradients[is_dense] = _outcome(_gradients, spelling, case, is_dense)
    return result, {key: x for key, x in gradients.items() if isinstance(x, list) and x}


def _check(spelling, case, result, gradients, guard):
    with guard.refusing():
        got = _outcome(_values, spelling, case)
        found = {is_dense: _gradients(spelling, case, is_dense) for is_dense in gradients}
    if isinstance(result, Exception):
        assert isinstance(got, RuntimeError | type(result)), f"not refused: {result}"
        return
    if isinstance(got, Exception):
        raise got
    assert (got.dtype, got.layout) == (result.dtype, result.layout)
    assert_values(case, got)
    if got.layout is COO and got.is_coalesced():
        positions = entries(got)[0].tolist()
        assert all(a < b for a, b in itertools.pairwise(positions)), "a false flag"
    if gradients:
        torch.testing.assert_close(found, gradients, equal_nan=True)


def _run(name, guard, count, step=1):
    cases = itertools.islice(grid(name, "gpu", "cpu"), 0, count, step)
    cases = [(*x, *_on_the_cpu(*x)) for x in cases if not _is_outside_the_trust(name, x[1])]
    failures = []
    for label, fault in LIBRARIES.items():
        with backends.emulated_gpu(fault):
            for spelling, case, *wanted in cases:
                try:
                    _check(spelling, case, *wanted, guard)
                except Exception as error:
                    if not (isinstance(error, LackedByCuda) and name in LACKED_BY_DENSE_TOO):
                        failures.append(f"{label}: {spelling.name}{case}: {error!r:.300}")
    assert cases
    assert not failures, f"{len(failures)} in {len(cases)} cases:\n" + "\n".join(failures[:8])


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "mul",
        "to_dense",
        "coalesce",
        "mm",
        "sparse_mm",
        "spmm",
        "sddmm",
        "softmax",
        "amax",
        "sparse_sum",
    ],
)
def test_a_sample_of_the_grid_is_right_on_the_routes(name, guard):
    _run(name, guard, 120, 3)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ROWS)
def test_the_grid_is_right_on_the_routes(name, guard):
    _run(name, guard, None)


def test_the_guard_refuses_what_cuda_lacks(guard):
    flags, slots = torch.ones(2, dtype=torch.bool), torch.zeros(2, dtype=torch.int64)
    with guard.refusing():
        assert flags.scatter_reduce(0, slots, flags, "sum").all()
        with pytest.raises(LackedByCuda, match="scatter_reduce_.two amax for torch.bool"):
            flags.scatter_reduce_(0, slots, flags, "amax")
        with pytest.raises(LackedByCuda, match="mm  for torch.int64"):
            slots[None] @ slots[:, None]
