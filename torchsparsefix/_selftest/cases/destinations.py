"""In-place and ``out=`` calls that write the wrong thing, or to the wrong place."""

import torch

from ..case import Group, matrices, refused, same

fault = Group("Destinations")


@fault("view.add_(COO) writes outside the view", "Only the view changes", unsafe=True)
def add_into_offset_view(device: str) -> None:
    a, _, _ = matrices(device)
    storage = torch.zeros(3, 4, 4, device=device)
    storage[1].add_(a.to_sparse())
    same(storage, torch.stack([a * 0, a, a * 0]))


@fault("add(CSR, b, out=b) corrupts b", "`b` holds the sum", unsafe=True)
def add_into_second_operand(device: str) -> None:
    for side in range(3, 24):  # whether the fault shows depends on the allocator
        cells = torch.arange(side * side, device=device).view(side, side)
        a, b = (cells % 5 == 1).float(), (cells % 3 == 0) * 2.0
        out = b.to_sparse_csr()
        torch.add(a.to_sparse_csr(), out, out=out)
        same(out, a + b)


@fault("COO.mul_(larger dense) changes its own shape", "An error, as for dense tensors")
def mul_in_place_grows(device: str) -> None:
    a, b, _ = matrices(device)
    refused(lambda: a[0].to_sparse().mul_(b))


@fault("expanded.add_(COO) writes to overlapping memory", "An error, as for dense tensors")
def add_into_expanded(device: str) -> None:
    a, _, _ = matrices(device)
    refused(lambda: torch.zeros(1, 4, device=device).expand(4, 4).add_(a.to_sparse()))
