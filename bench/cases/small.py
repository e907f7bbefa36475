"""Every call of the conformance grid that stock serves, on small matrices in three storages.

The grid's cases give each call's kinds of arguments. Here they are filled with one float32 matrix
and dense operands that fit it. A call counts if stock runs it and agrees with us, since the grid
has tested our result already.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.operators import grid
from tests.support.samples import Sample, seeded
from torchsparsefix._dispatch.record import OPERATORS

from ..harness import answers
from ..harness.matrices import Matrix, scattered
from ..harness.results import OURS, STOCK
from ..harness.timing import Case, Contender, patched

STORAGES = "uncoalesced", "coo", "csr"
_SIDE, _WIDTH = 40, 16  # of the matrix on which the calls are chosen, and of a dense factor
_MOST_DENSE_ELEMENTS = 1 << 20
_IN_PLACE_CALLS = 20  # on one copy of the destination, whose values and entries may grow


class _Dense(NamedTuple):
    """A dense operand. A size of None is the matrix's side."""

    sizes: tuple[int | None, ...]
    dtype: torch.dtype


_SPARSE = "sparse"  # stands for a sparse operand


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]  # with `_SPARSE` and `_Dense` for the tensors
    options: dict[str, Any]
    storage: str
    is_quadratic: bool = False  # whether an operand or the result has the matrix's dense size


def _functions(name: str) -> dict[str, Callable[..., Any]]:
    """Return PyTorch's public functions that lead to an operator, by name."""
    operator = OPERATORS[name]
    found = {}
    for spelling in (*operator.aten, *operator.in_place, *operator.mode[:1]):
        base = spelling.partition(".")[0]
        owners = [torch.sparse] if base.startswith("_sparse_") else [Tensor, torch, F, torch.linalg]
        names = base, base.removeprefix("_sparse_"), base.lstrip("_")
        public = (
            getattr(owner, x, None) for owner in owners for x in names if not re.match("_[^_]", x)
        )
        if function := next(filter(callable, public), None):
            found["sparse." * (owners[0] is torch.sparse) + function.__name__] = function
    return found


def _choices(x: Any) -> list[Any]:
    """Return what may stand for an argument of the grid. A dense matrix tries each width."""
    if isinstance(x, list) and any(isinstance(item, Sample | Tensor) for item in x):
        return [list(items) for items in itertools.product(*map(_choices, x))]
    tensor = x.tensor if isinstance(x, Sample) else x
    if not isinstance(tensor, Tensor):
        return [x]
    if tensor.layout is not torch.strided:
        return [_SPARSE] * (tensor.dim() == 2)
    dtype = torch.float32 if isinstance(x, Sample) or x.is_floating_point() else x.dtype
    sizes = [(1,) if size == 1 else (_WIDTH, None) for size in tensor.shape]
    return [_Dense(shape, dtype) for shape in itertools.product(*sizes)] * (tensor.dim() <= 2)


def _kind(x: Any) -> str:
    if isinstance(x, list):
        return "list" if all(isinstance(item, int) for item in x) else "+".join(map(_kind, x))
    if isinstance(x, _Dense):
        return ("scalar", "vector", "dense")[len(x.sizes)]
    return x if isinstance(x, str) else "number" if isinstance(x, int | float) else "option"


def _stored(a: Matrix, storage: str) -> Tensor:
    values = a.values * 0.3  # within the domain of every function
    a = Matrix(a.rows, a.columns, values, a.shape)
    if storage != "uncoalesced":
        return a.coo().clone() if storage == "coo" else a.csr().clone()
    order = torch.randperm(a.entries, device=a.device)
    return torch.sparse_coo_tensor(
        torch.stack([a.rows, a.columns])[:, order], values[order], a.shape
    )


def _filled(x: Any, sparse: Iterator[Tensor], a: Tensor) -> Any:
    if isinstance(x, list):
        return [_filled(item, sparse, a) for item in x]
    if not isinstance(x, _Dense):
        return next(sparse) if x == _SPARSE else x
    uniform = torch.rand([size or a.shape[0] for size in x.sizes], device=a.device)
    if x.dtype is torch.bool:
        return uniform < 0.5
    return uniform + 0.5 if x.dtype.is_floating_point else (uniform * a.shape[0]).to(x.dtype)


def _read(result: Any) -> Any:
    """Bring any result to the form that `answers.difference` compares."""
    if isinstance(result, list | tuple):
        return tuple(map(_read, result))
    result = torch.as_tensor(result).detach()
    if result.layout is torch.strided:
        return result
    coo, keys = result.to_sparse_coo(), 0
    for coordinates, size in zip(coo._indices(), coo.shape, strict=False):
        keys = keys * size + coordinates
    return answers.entries(keys + coo._indices().new_zeros(coo._nnz()), coo._values())


def operands(a: Matrix) -> dict[str, list[Tensor]]:
    """Return, in each storage, `a` and two more matrices of its shape with other entries."""
    others = [scattered(*a.shape, a.entries).to(str(a.device)) for _ in range(2)]
    return {storage: [_stored(x, storage) for x in (a, *others)] for storage in STORAGES}


def case(call: Call, given: dict[str, list[Tensor]]) -> Case:
    """Return the call on these operands, for `measure_together`. Stock's result is expected."""
    sparse = given[call.storage]
    first, *rest = _filled(call.arguments, itertools.cycle(sparse), sparse[0])
    name = call.function.__name__
    is_in_place = isinstance(first, Tensor) and name.endswith("_") and not name.endswith("__")
    target = [first]

    @contextlib.contextmanager
    def fresh() -> Iterator[None]:
        target[0] = first.clone() if is_in_place else first
        yield
        target[0] = first

    def run() -> Any:
        return call.function(target[0], *rest, **call.options)

    most = _IN_PLACE_CALLS if is_in_place else float("inf")
    contenders = [Contender(x, run, _read, fresh, calls_per_turn=most) for x in (OURS, STOCK)]
    with fresh():
        return Case(contenders, _read(run()), cancels=True)


def _size(value: Any) -> int:
    if isinstance(value, tuple):
        return _SIDE**2 if len(value) >= _SIDE else max(map(_size, value), default=0)
    return int(value.numel())


def _first_that_runs(ways: list[Call], given: dict[str, list[Tensor]]) -> tuple[Call, Case] | None:
    for call in ways:
        with contextlib.suppress(RuntimeError, TypeError, IndexError, ValueError):
            return call, case(call, given)
    return None


def _candidates(names: tuple[str, ...]) -> dict[str, list[Call]]:
    """Return, by the name of a call and the kinds of its arguments, the ways to fill them in."""
    found: dict[str, list[Call]] = {}
    for name in names:
        spellings = [*itertools.product(_functions(name).items(), STORAGES)]
        cases = grid.ROWS[name][0](seeded(name, 0), "cpu")
        for given in (x for x in cases if not isinstance(x.want, str)):
            ways = [[*x] for x in itertools.product(*map(_choices, given.operands))]
            kinds = "-".join(map(_kind, ways[0])) if ways else ""
            for (title, function), storage in spellings:
                if _SPARSE in kinds:
                    calls = [Call(function, way, given.options, storage) for way in ways]
                    found.setdefault(f"{title}-{kinds}-{storage}", calls)
    return found


@cache
def calls(names: tuple[str, ...] = (*grid.ROWS,)) -> dict[str, Call]:
    """Return the calls of these rows that stock serves, by name. PyTorch must be unpatched."""
    torch.manual_seed(0)
    given = operands(scattered(_SIDE, _SIDE, 90))
    tries = {title: _first_that_runs(ways, given) for title, ways in _candidates(names).items()}
    ran = [(title, *tried) for title, tried in tries.items() if tried]
    found = {}
    with patched():
        results = [_ours(tried) for _, _, tried in ran]
    for (title, call, tried), result in zip(ran, results, strict=True):
        if result is not None and not answers.difference(_read(result), tried.expected, None, True):
            has_square = any(x.sizes == (None, None) for x in call.arguments if type(x) is _Dense)
            is_quadratic = has_square or _size(tried.expected) >= _SIDE**2
            found[title] = call._replace(is_quadratic=is_quadratic)
    return found


def _ours(tried: Case) -> Any:
    """Return our result, or None if we refuse the call, as we do where stock's is wrong."""
    with contextlib.suppress(RuntimeError), tried.contenders[0].context():
        return tried.contenders[0].call()
    return None


def fits(call: Call, side: int) -> bool:
    """Return False if the call needs a dense matrix that is too large to be a small call."""
    return not call.is_quadratic or side**2 <= _MOST_DENSE_ELEMENTS
