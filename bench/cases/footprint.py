"""Peak memory, growth with size, and import time. Each is measured in a fresh process.

``python -m bench.cases.footprint DEVICE THREADS NODES WORKLOAD...`` is that process, for memory.
"""

import compileall
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchsparsefix
from torchsparsefix._primitives import backends

from ..harness.matrices import Matrix, positive
from ..harness.results import Usage
from ..harness.timing import clock, size_in_bytes
from .operators import WIDTH

NODES = 1_000_000
PER_ROW = 10
_GATHERED_BYTES = 1 << 20

Call = Callable[[], Any]

_STATUS, _CLEAR = Path("/proc/self/status"), Path("/proc/self/clear_refs")
_IMPORTS = """
import json, time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import torchsparsefix
print(json.dumps({"torch": middle - start, "torchsparsefix": time.perf_counter() - middle}))
"""


def _matrix(nodes: int, choices: int | None = None) -> Matrix:
    """Each row has one entry in each tenth of the columns, so it is built already sorted."""
    rows, band = torch.arange(nodes).repeat_interleave(PER_ROW), nodes // PER_ROW
    columns = torch.randint(choices or band, (nodes, PER_ROW)) + torch.arange(PER_ROW) * band
    return Matrix(rows, columns.flatten(), torch.rand(len(rows)), (nodes, nodes))


def _learnable(nodes: int) -> Call:
    edges = torch.randint(nodes, (2, nodes * PER_ROW))
    weights = torch.rand(nodes * PER_ROW, requires_grad=True)
    x = torch.rand(nodes, WIDTH, requires_grad=True)

    def step() -> tuple[Tensor, ...]:
        out = torch.sparse.mm(torch.sparse_coo_tensor(edges, weights, (nodes, nodes)), x)
        return torch.autograd.grad(out.square().mean(), (weights, x))

    return step


def _product(nodes: int, layout: str, dtype: torch.dtype = torch.float32) -> Call:
    a = getattr(_matrix(nodes).astype(dtype), layout)()
    x = (torch.rand(nodes, WIDTH) < 0.05).to(dtype)
    return lambda: a @ x


def _boolean_through_floats(nodes: int) -> Call:
    a, x = _matrix(nodes).astype(torch.bool).csr(), torch.rand(nodes, WIDTH) < 0.05
    torchsparsefix.unpatch()
    return lambda: (a.float() @ x.float()).bool()


def _elementwise(nodes: int, apply: Callable[[Tensor, Tensor], Tensor]) -> Call:
    a, b = _matrix(nodes, 2).csr(), _matrix(nodes, 2).csr()
    return lambda: apply(a, b)


def _coalesce(nodes: int) -> Call:
    indices = torch.randint(nodes, (2, nodes * PER_ROW))
    values = positive(nodes * PER_ROW, device=indices.device)
    return torch.sparse_coo_tensor(indices, values, (nodes, nodes)).coalesce


def _everyday(nodes: int, call: Callable[[Tensor, Tensor], Tensor]) -> Call:
    """Apply a selection or a join to CSR, given a mask of half the rows or columns."""
    a, mask = _matrix(nodes).csr(), torch.rand(nodes) < 0.5
    return lambda: call(a, mask)


def _gather(source: Tensor, places: Tensor) -> Call:
    """Piece by piece into a buffer that stays in cache, so that only the reading can miss it."""
    pieces = places.split(_GATHERED_BYTES // source[0].nbytes)
    buffer = source[pieces[0]]

    def call() -> Tensor:
        for piece in pieces:
            torch.index_select(source, 0, piece, out=buffer[: len(piece)])
        return buffer

    return call


def _gather_rows(nodes: int, dtype: torch.dtype) -> Call:
    """Those that a product reads, in its order."""
    return _gather(torch.ones(nodes, WIDTH, dtype=dtype), _matrix(nodes).columns)


def _copy_rows(nodes: int, dtype: torch.dtype) -> Call:
    return torch.ones(nodes, WIDTH, dtype=dtype).clone


def _gather_entries(nodes: int) -> Call:
    """One array of indices in random order, as a sort leaves them to be read."""
    return _gather(torch.arange(nodes * PER_ROW), torch.randperm(nodes * PER_ROW))


def _copy_entries(nodes: int) -> Call:
    """The two indices and the value of each."""
    return torch.ones(nodes * PER_ROW, 5, dtype=torch.int32).clone


WORKLOADS: dict[str, tuple[str, Callable[[int], Call]]] = {
    "learnable": ("Training step with learnable weights", _learnable),
    "csr-dense": ("CSR @ dense", lambda nodes: _product(nodes, "csr")),
    "coo-dense": ("COO @ dense", lambda nodes: _product(nodes, "coo")),
    "boolean": ("Boolean CSR @ dense", lambda nodes: _product(nodes, "csr", torch.bool)),
    "boolean-stock": ("Boolean CSR @ dense, stock through float32", _boolean_through_floats),
    "csr-add": ("CSR + CSR", lambda nodes: _elementwise(nodes, torch.add)),
    "csr-mul": ("CSR * CSR", lambda nodes: _elementwise(nodes, torch.mul)),
    "coalesce": ("coalesce", _coalesce),
    "row-mask": ("`A[mask]`", partial(_everyday, call=lambda a, mask: a[mask])),
    "column-mask": ("`A[:, mask]`", partial(_everyday, call=lambda a, mask: a[:, mask])),
    "cat": ("`cat` by columns", partial(_everyday, call=lambda a, _: torch.cat([a, a], 1))),
    "gather-rows": ("A plain gather of dense rows", partial(_gather_rows, dtype=torch.float32)),
    "copy-rows": ("A plain copy of dense rows", partial(_copy_rows, dtype=torch.float32)),
    "gather-flags": ("A plain gather of Boolean rows", partial(_gather_rows, dtype=torch.bool)),
    "copy-flags": ("A plain copy of Boolean rows", partial(_copy_rows, dtype=torch.bool)),
    "gather-entries": ("A plain gather of entries", _gather_entries),
    "copy-entries": ("A plain copy of entries", _copy_entries),
}

# A gather and a copy of the workload's data. Their work is linear, so the cache alone makes their
# time grow faster than their size.
YARDSTICKS = {
    "csr-dense": ("gather-rows", "copy-rows"),
    "coo-dense": ("gather-rows", "copy-rows"),
    "boolean": ("gather-flags", "copy-flags"),
    "coalesce": ("gather-entries", "copy-entries"),
    **dict.fromkeys(("row-mask", "column-mask", "cat"), ("gather-entries", "copy-entries")),
}


def with_yardsticks(workloads: list[str]) -> list[str]:
    needed = {*workloads, *(name for chosen in workloads for name in YARDSTICKS.get(chosen, ()))}
    return [name for name in WORKLOADS if name in needed]


def can_measure(device: str) -> bool:
    """On the CPU it takes Linux's record of the peak resident size, which can be reset."""
    return device == "cuda" or os.access(_CLEAR, os.W_OK)


def _peak(device: str, reset: bool = False) -> int:
    if device == "cuda":
        if reset:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated()
    if reset:
        _CLEAR.write_text("5")
    return int(_STATUS.read_text().partition("VmHWM:")[2].split()[0]) * 1024


def _usage(workload: str, nodes: int, device: str) -> Usage:
    torchsparsefix.patch()
    with torch.device(device):
        WORKLOADS[workload][1](10 * PER_ROW)()  # loads the code, so that it does not count
        call = WORKLOADS[workload][1](nodes)
    before = _peak(device, reset=True)
    result = size_in_bytes(call())
    total = _peak(device)
    ticks = [clock(device)]
    for _ in range(3):
        call()
        ticks.append(clock(device))
    seconds = statistics.median(b - a for a, b in zip(ticks, ticks[1:], strict=False))
    return Usage(nodes * PER_ROW, seconds, total - before, total, result)


def _python(*arguments: str, **environment: str) -> Any:
    output = subprocess.check_output(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TORCHSPARSEFIX_CPU_BACKEND": backends.current()} | environment,
    )
    return json.loads(output)


def growth(workloads: list[str], nodes: int, device: str, threads: int) -> dict[str, list[Usage]]:
    """Each workload at a tenth of `nodes`, then at `nodes`.

    glibc is told to hand back every large block, or a call could hide in memory freed before it.
    """
    arguments = "-m", "bench.cases.footprint", device, str(threads), str(nodes), *workloads
    found = _python(*arguments, MALLOC_MMAP_THRESHOLD_="131072")
    return {name: [Usage(*usage) for usage in usages] for name, usages in found.items()}


def import_seconds(runs: int) -> dict[str, float]:
    """Time the imports from bytecode, which pip writes and an editable install may lack."""
    compileall.compile_dir(Path(torchsparsefix.__file__).parent, quiet=1)
    found = [_python("-c", _IMPORTS, TORCHSPARSEFIX_AUTOPATCH="1") for _ in range(runs)]
    return {name: statistics.median(run[name] for run in found) for name in found[0]}


def _main(device: str, threads: str, nodes: str, *workloads: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(int(threads))
    sizes = int(nodes) // 10, int(nodes)
    print(json.dumps({name: [_usage(name, n, device) for n in sizes] for name in workloads}))


if __name__ == "__main__":
    _main(*sys.argv[1:])
