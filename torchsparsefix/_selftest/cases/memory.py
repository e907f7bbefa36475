"""Hidden dense matrices, and memory that only grows."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..._torch.arrays import entry_count
from ..case import Group, coo, csr, opted_in, require, same, tensor

fault = Group("Memory")

# No address space holds a dense matrix of this side, so asking for one fails at once.
_SIDE = 2**23
_ROWS, _COLUMNS = [1, _SIDE - 2], [6, 0]
_IN_PROPORTION = "Memory in proportion to the entries"


def _huge_gradient(device: str, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
    values = tensor([3, -2], device).requires_grad_()
    x = torch.zeros(_SIDE, 1, device=device)
    x[_COLUMNS] = tensor([[4], [11]], device)
    same(torch.autograd.grad(multiply(values, x).sum(), values)[0], [4, 11])


def _huge_coo(values: Tensor) -> Tensor:
    return coo([_ROWS, _COLUMNS], values, (_SIDE, _SIDE))


@fault("The gradient of torch.sparse.mm(COO, x) is formed densely", _IN_PROPORTION)
def coo_gradient_memory(device: str) -> None:
    _huge_gradient(device, lambda values, x: torch.sparse.mm(_huge_coo(values), x))


@fault("The gradient of sparse_csr_tensor's values is formed densely", _IN_PROPORTION)
def csr_gradient_memory(device: str) -> None:
    pointers = torch.zeros(_SIDE + 1, dtype=torch.int64, device=device)
    for row in _ROWS:
        pointers[row + 1 :] += 1

    def multiply(values: Tensor, x: Tensor) -> Tensor:
        return torch.sparse.mm(csr(pointers, _COLUMNS, values, (_SIDE, _SIDE)), x)

    _huge_gradient(device, multiply)


@fault("The gradient of COO @ x is formed densely", f"{_IN_PROPORTION}, in `sparse_mode()`")
def matmul_gradient_memory(device: str) -> None:
    with opted_in():
        _huge_gradient(device, lambda values, x: _huge_coo(values) @ x)


def _bytes_held(device: str) -> int:
    if torch.device(device).type == "cuda":
        return torch.cuda.memory_allocated(device)
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _stays_flat(device: str, step: Callable[[], object]) -> None:
    """A leak grows in every round. An allocator that is warming up does not."""
    growth = []
    for _ in range(4):
        before = _bytes_held(device)
        for _ in range(40):
            step()
        growth.append(_bytes_held(device) - before)
    least = min(growth[2:])
    require(least < 2**20, f"each call keeps {least // 40 // 1024} KiB")


def _stripes(device: str, period: int) -> Tensor:
    return (torch.arange(256 * 256, device=device) % period == 0).view(256, 256).float()


def add_leak(device: str) -> None:
    a, b = _stripes(device, 2).to_sparse_csr(), _stripes(device, 3).to_sparse_csr()
    _stays_flat(device, lambda: a + b)


def accumulation_leak(device: str) -> None:
    weight = _stripes(device, 2).to_sparse_csr().requires_grad_()
    x = torch.ones(256, 1, device=device)
    _stays_flat(device, lambda: torch.sparse.mm(weight, x).sum().backward())


if sys.platform != "win32":  # where the standard library cannot read a process's memory
    fault("CSR + CSR leaks on every call", "Memory stays flat")(add_leak)
    fault("Accumulating the gradient of a CSR weight leaks", "Memory stays flat")(accumulation_leak)


@fault("The momentum of a sparse embedding grows at every step", "It stays near the table's size")
def momentum_growth(device: str) -> None:
    table = torch.nn.Embedding(30, 3, sparse=True, device=device)
    momentum = None
    for step in range(100):
        words = torch.arange(10, device=device) * step % 30
        (grad,) = torch.autograd.grad(table(words).square().sum(), table.weight)
        momentum = grad.clone() if momentum is None else momentum.mul_(0.9).add_(grad)  # as in SGD
        stored = entry_count(momentum)
        require(stored <= 60, f"{stored} rows are stored for a table of 30")
