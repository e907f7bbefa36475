"""For each operation: its operands, its contenders and the right answer.

Ours is the plain torch call on tensors with int64 indices, and "stock" is that same call unpatched
wherever it runs. The other contenders named "stock, ..." are PyTorch's better routes. Those start
from an operand of the same layout, so a conversion to another layout is part of their time.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from examples import gcn
from torchsparsefix._primitives import backends

from ..harness import answers
from ..harness.matrices import Matrix, positive
from ..harness.results import FORCED, OURS, STOCK
from ..harness.timing import Case, Contender, patched
from ..rivals.peers import Peers

WIDTH = 64
BLOCK = 4
MOST_DENSE_GRADIENT_BYTES = 2 << 30
MOST_DENSE_ELEMENTS = 1 << 24
MOST_MULTIPLICATIONS = 3_000_000
MOST_BLOCKS = 100_000
MOST_LOOKUPS = 100_000
MOST_ATTENDED = 250_000
MOST_LEAKED_BYTES_PER_TURN = 8 << 20

LIMITS = [
    "Stock's backward pass for a COO matrix builds its dense gradient. It is skipped where that "
    f"takes over {MOST_DENSE_GRADIENT_BYTES >> 30} GiB.",
    "Stock's CSR @ CSR leaks about 8 bytes for each entry of its result. Its turns end once they "
    f"may have leaked {MOST_LEAKED_BYTES_PER_TURN >> 20} MiB.",
    f"All contenders get the same leading rows of a matrix: for `to_dense`, up to "
    f"{MOST_DENSE_ELEMENTS:,} elements; for CSR @ CSR, up to {MOST_MULTIPLICATIONS:,} "
    f"multiplications; for BSR, up to {MOST_BLOCKS:,} entries. An embedding gradient has up to "
    f"{MOST_LOOKUPS:,} lookups, drawn from the matrix's column indices.",
    f"Attention takes the leading rows up to {MOST_ATTENDED:,} entries. For it and the whole jobs, "
    "columns wrap around so that the graph is square.",
]

INT32, REDUCE, _CONVERTED = "stock, int32", "stock, reduce", "stock, to CSR"


def both(call: Callable[[], Any]) -> list[Contender]:
    return [Contender(OURS, call, context=patched), Contender(STOCK, call)]


def with_forced_route(case: Case) -> Case:
    """Adds our contender once more, with our GPU kernels in place of the default routes."""
    ours, *others = case.contenders

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with ours.context(), backends.gpu_route("ours"):
            yield

    return replace(case, contenders=[ours, replace(ours, name=FORCED, context=context), *others])


def stock_routes(a: Matrix, calls: dict[str, Callable[[], Any]]) -> list[Contender]:
    """`reduce=` exists on the CPU alone."""
    on_cpu = a.device.type == "cpu"
    return [Contender(name, call) for name, call in calls.items() if on_cpu or "reduce" not in name]


def _summed(a: Tensor, x: Tensor) -> Tensor:
    return torch.sparse.mm(a, x, "sum")


def _dense(a: Matrix, width: int = WIDTH) -> Tensor:
    return positive(a.shape[1], width, device=a.device)


def csr_product(a: Matrix, peers: Peers, width: int = WIDTH) -> Case:
    x, csr, narrow = _dense(a, width), a.csr(), a.csr(torch.int32)
    expected = answers.product(a, x)
    routes = stock_routes(a, {INT32: lambda: narrow @ x, REDUCE: lambda: _summed(narrow, x)})
    others = routes + peers.enter("product", expected, a, x)
    return Case(both(lambda: csr @ x) + others, expected, [csr, x], multiply_adds=a.entries * width)


@contextlib.contextmanager
def _patched_and_deterministic() -> Iterator[None]:
    switches = torch.utils.deterministic
    filled, switches.fill_uninitialized_memory = switches.fill_uninitialized_memory, False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    try:
        with patched():
            yield
    finally:
        torch.use_deterministic_algorithms(False)
        switches.fill_uninitialized_memory = filled  # type: ignore[attr-defined]


def deterministic_product(a: Matrix, peers: Peers, width: int = WIDTH) -> Case:
    """On CUDA, this setting replaces cuSPARSE by our kernel. Stock runs without it."""
    case = csr_product(a, peers, width)
    case.contenders[0].context = _patched_and_deterministic
    return case


def vector_product(a: Matrix, peers: Peers) -> Case:
    column, csr, narrow = _dense(a, 1), a.csr(), a.csr(torch.int32)
    x, expected = column[:, 0], answers.product(a, column)[:, 0]
    routes = stock_routes(
        a, {INT32: lambda: narrow @ x, REDUCE: lambda: _summed(narrow, column)[:, 0]}
    )
    others = routes + peers.enter("product", expected, a, x)
    return Case(both(lambda: csr @ x) + others, expected, [csr, x], multiply_adds=a.entries)


def coo_product(a: Matrix, peers: Peers) -> Case:
    x, coo = _dense(a), a.coo()
    expected = answers.product(a, x)
    routes = {
        _CONVERTED: lambda: coo.to_sparse_csr() @ x,
        f"{REDUCE} after to CSR": lambda: _summed(coo.to_sparse_csr(), x),
    }
    others = stock_routes(a, routes) + peers.enter("product", expected, a, x)
    return Case(both(lambda: coo @ x) + others, expected, [coo, x], multiply_adds=a.entries * WIDTH)


def transposed_product(a: Matrix, peers: Peers) -> Case:
    x, csr, narrow = positive(a.shape[0], WIDTH, device=a.device), a.csr(), a.csr(torch.int32)
    expected = answers.product(a.transposed(), x)
    routes = stock_routes(a, {INT32: lambda: narrow.t() @ x})
    others = routes + peers.enter("product", expected, a, x, True)
    contenders = both(lambda: csr.t() @ x) + others
    return Case(contenders, expected, [csr, x], multiply_adds=a.entries * WIDTH)


def _through_floats(a: Matrix, x: Tensor, finish: Callable[[Tensor], Tensor]) -> Case:
    """Stock's `@` lacks the dtype. Its better route keeps a float32 copy of the matrix."""
    csr, kept = a.csr(), a.astype(torch.float32).csr(torch.int32)
    contenders = [
        Contender(OURS, lambda: csr @ x, context=patched),
        Contender(STOCK, lambda: finish(csr.float() @ x.float())),
        Contender(INT32, lambda: finish(kept @ x.float())),
    ]
    return Case(contenders, finish(answers.product(a, x)), [csr, x])


def bfloat16_product(a: Matrix, peers: Peers) -> Case:
    a, x = a.astype(torch.bfloat16), _dense(a).bfloat16()
    case, narrow = _through_floats(a, x, Tensor.bfloat16), a.csr(torch.int32)
    case.contenders += stock_routes(a, {REDUCE: lambda: _summed(narrow, x)})
    return replace(case, multiply_adds=a.entries * WIDTH)


def boolean_product(a: Matrix, peers: Peers) -> Case:
    """One element in twenty is true, so that few rows of the result fill up early."""
    a, x = a.astype(torch.bool), _dense(a) < 0.55
    case = _through_floats(a, x, Tensor.bool)
    case.contenders += peers.enter("product", case.expected, a, x)
    return case


def gradients(a: Matrix, peers: Peers, layout: str) -> Case:
    x, upstream = _dense(a).requires_grad_(), positive(a.shape[0], WIDTH, device=a.device)

    def step(matrix: Tensor, multiply: Callable[..., Tensor] = torch.sparse.mm) -> tuple[Any, ...]:
        matrix = matrix.detach().requires_grad_()
        out = multiply(matrix, x)
        return out, *torch.autograd.grad(out, (matrix, x), upstream)

    values = a.values.clone().requires_grad_()
    out = answers.product(a, x.detach(), values)
    (to_values,) = torch.autograd.grad(out, values, upstream)
    to_x = answers.product(a.transposed(), upstream)
    expected = out.detach(), answers.entries(a.keys, to_values), to_x

    sparse, narrow = getattr(a, layout)(), a.csr(torch.int32)
    ours, stock = both(lambda: step(sparse))
    routes: dict[str, Callable[[], Any]]
    if layout == "csr":
        routes = {
            INT32: lambda: step(narrow),
            REDUCE: lambda: step(narrow, _summed),
            f"{REDUCE} with int64": lambda: step(sparse, _summed),
        }
    else:
        routes = {
            _CONVERTED: lambda: step(sparse.to_sparse_csr()),
            f"{REDUCE} after to CSR": lambda: step(sparse.to_sparse_csr(), _summed),
        }
        if (size := sparse.numel() * sparse.itemsize) > MOST_DENSE_GRADIENT_BYTES:
            stock.skip = f"its dense gradient takes {size / 2**30:.1f} GiB"
    others = stock_routes(a, routes) + peers.enter("gradients", expected, a, x.detach(), upstream)
    operands = sparse, x, upstream
    return Case([ours, stock, *others], expected, operands, multiply_adds=3 * a.entries * WIDTH)


def elementwise(a: Matrix, peers: Peers, operation: str, layout: str) -> Case:
    """The second operand keeps half of the first's entries, and moves the rest along their rows."""
    moved = torch.rand_like(a.values) < 0.5
    columns = torch.where(moved, torch.randint_like(a.columns, a.shape[1]), a.columns)
    b = Matrix.of(a.rows, columns, a.shape)
    if operation == "add":
        expected = answers.entries(torch.cat([a.keys, b.keys]), torch.cat([a.values, b.values]))
    else:
        nearest = torch.searchsorted(b.keys, a.keys).clamp_max(b.entries - 1)
        shared = b.keys[nearest] == a.keys
        expected = answers.entries(a.keys, a.values * b.values[nearest] * shared)
    apply, left, right = getattr(operator, operation), getattr(a, layout)(), getattr(b, layout)()
    contenders = both(lambda: apply(left, right))
    if layout == "csr":
        narrow = a.csr(torch.int32), b.csr(torch.int32)
        contenders += stock_routes(a, {INT32: lambda: apply(*narrow)})
    return Case(contenders + peers.enter(operation, expected, a, b), expected, [left, right])


def _read_coalesced(result: Tensor) -> Any:
    """The indices as they are stored, since sorting and merging them is the work."""
    keys, *columns = result.indices()
    return answers.Entries(
        keys * result.shape[1] + columns[0] if columns else keys, result.values()
    )


def _coalescing(sparse: Tensor, keys: Tensor) -> Case:
    contenders = [replace(c, read=_read_coalesced) for c in both(sparse.coalesce)]
    return Case(contenders, answers.entries(keys, sparse._values()), [sparse])


def coalesce(a: Matrix, peers: Peers) -> Case:
    """The entries and a quarter as many repeats, in random order."""
    picks = torch.randperm(a.entries, device=a.device)
    picks = picks[torch.randperm(a.entries * 5 // 4, device=a.device) % a.entries]
    indices, values = torch.stack([a.rows[picks], a.columns[picks]]), a.values[picks]
    case = _coalescing(torch.sparse_coo_tensor(indices, values, a.shape), a.keys[picks])
    case.contenders += peers.enter("coalesce", case.expected, indices, values, a.shape)
    return case


def embedding_gradient(a: Matrix, peers: Peers) -> Case:
    lookups = a.columns[torch.randperm(a.entries, device=a.device)[:MOST_LOOKUPS]]
    values = positive(len(lookups), WIDTH, device=a.device)
    return _coalescing(torch.sparse_coo_tensor(lookups[None], values, (a.shape[1], WIDTH)), lookups)


def to_dense(a: Matrix, peers: Peers, layout: str) -> Case:
    a = a.head(a.rows.new_full(a.shape[:1], a.shape[1]), MOST_DENSE_ELEMENTS)
    sparse = getattr(a, layout)()
    expected = a.values.new_zeros(a.shape).index_put_((a.rows, a.columns), a.values)
    return Case(both(sparse.to_dense) + peers.enter("to_dense", expected, a), expected, [sparse])


def sparse_product(a: Matrix, peers: Peers) -> Case:
    """A square matrix times itself, and any other times its transpose."""
    b = a if a.shape[0] == a.shape[1] else a.transposed()
    pointers = b.pointers
    lengths = pointers.diff()
    work = a.rows.new_zeros(a.shape[0]).index_add_(0, a.rows, lengths[a.columns])
    a = a.head(work, MOST_MULTIPLICATIONS)

    counts = lengths[a.columns]
    first = torch.repeat_interleave(counts)
    second = torch.arange(len(first), device=a.device)
    second += (pointers[a.columns] - counts.cumsum(0) + counts)[first]
    keys = a.rows[first] * b.shape[1] + b.columns[second]
    expected = answers.entries(keys, a.values[first] * b.values[second])

    left, right, narrow = a.csr(), b.csr(), (a.csr(torch.int32), b.csr(torch.int32))
    ours, *stock = both(lambda: left @ right) + stock_routes(a, {INT32: lambda: torch.mm(*narrow)})
    for contender in stock:
        contender.calls_per_turn = MOST_LEAKED_BYTES_PER_TURN / (8 * len(expected.keys) + 1)
    others = peers.enter("sparse_product", expected, a, b)
    return Case([ours, *stock, *others], expected, [left, right], multiply_adds=len(keys))


def unusual_product(
    a: Matrix, peers: Peers, width: int = WIDTH, change: Callable[[Tensor], Tensor] = Tensor.float
) -> Case:
    """CSR @ dense against stock alone, with a dense operand of another width, dtype or storage."""
    x = change(_dense(a, width))
    csr = a.astype(x.dtype).csr()
    expected = answers.product(a, x)
    return Case(both(lambda: csr @ x), expected, [csr, x], multiply_adds=a.entries * width)


def block_product(a: Matrix, peers: Peers) -> Case:
    a = a.head(a.pointers.diff(), MOST_BLOCKS)
    rows, columns = (size + -size % BLOCK for size in a.shape)
    a = replace(a, shape=(rows, columns))
    x, bsr = _dense(a), a.bsr(BLOCK)
    work = bsr.values().numel() * WIDTH
    return Case(both(lambda: bsr @ x), answers.product(a, x), [bsr, x], multiply_adds=work)


def reversed_product(a: Matrix, peers: Peers) -> Case:
    x, csr = positive(WIDTH, a.shape[0], device=a.device), a.csr()
    expected = answers.product(a.transposed(), x.T).T
    return Case(both(lambda: x @ csr), expected, [csr, x], multiply_adds=a.entries * WIDTH)


def dense_operation(a: Matrix, peers: Peers, apply: Callable[[Tensor], Tensor]) -> Case:
    x = positive(*a.shape, device=a.device)
    return Case(both(lambda: apply(x)), apply(x))


def training_run(data: gcn.Dataset, epochs: int) -> Case:
    """Rounding differences grow from step to step, so the loss curves get a wider tolerance."""

    def losses() -> Tensor:
        return gcn.train(data, epochs).losses

    return Case(both(losses), losses(), tolerance=1e-2)
