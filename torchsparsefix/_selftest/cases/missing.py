"""Dtypes, layouts and shapes that dense tensors have and sparse ones are refused."""

import io

import torch

from ... import compat
from ..case import Group, coo, matrices, opted_in, same, tensor

fault = Group("Missing dtypes, layouts and shapes")

_OR_OF_ANDS = "A Boolean OR of ANDs"


@fault("Boolean COO fails in to_dense, coalesce or +", "Duplicates are ORed")
def bool_to_dense(device: str) -> None:
    file = io.BytesIO()
    torch.save(coo([[2, 0, 2, 1]], tensor([1, 1, 1, 0], device, torch.bool), (4,)), file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    for result in (loaded, loaded.coalesce(), loaded + loaded):
        same(result, tensor([1, 0, 1, 0], device, torch.bool))


@fault("Boolean sparse @ dense is refused", _OR_OF_ANDS)
def bool_product(device: str) -> None:
    a, _, x = matrices(device)
    for sparse in (a.bool().to_sparse(), a.bool().to_sparse_csr()):
        same(torch.sparse.mm(sparse, x.bool()), a @ x > 0)


@fault("torch_sparse's spmm has no Boolean product", f"{_OR_OF_ANDS} in `compat`", has_stock=False)
def bool_product_compat(device: str) -> None:
    a, _, x = matrices(device)
    same(compat.spmm(a.nonzero().t(), a[a != 0].bool(), 4, 4, x.bool()), a @ x > 0)


@fault("Boolean COO @ COO is refused", _OR_OF_ANDS)
def bool_sparse_product(device: str) -> None:
    a, b, _ = matrices(device)
    same(torch.sparse.mm(a.bool().to_sparse(), b.bool().to_sparse()), a @ b > 0)


@fault("Integer CSR @ dense is refused", "Exact, without passing through floats")
def integer_product(device: str) -> None:
    a = tensor([[2**53, 1]], device, torch.int64).to_sparse_csr()
    same(a @ tensor([[1], [1]], device, torch.int64), [[2**53 + 1]])


@fault("float16 and bfloat16 CSR @ dense are refused", "The dense product")
def half_product(device: str) -> None:
    a, _, x = matrices(device)
    for dtype in (torch.float16, torch.bfloat16):
        same(torch.sparse.mm(a.to(dtype).to_sparse_csr(), x.to(dtype)), (a @ x).to(dtype))


@fault("bfloat16 bmm with a COO batch is refused", "The dense product")
def half_bmm(device: str) -> None:
    a, _, x = (torch.stack([m, m.flip(0)]) for m in matrices(device))
    same(torch.bmm(a.bfloat16().to_sparse(), x.bfloat16()), (a @ x).bfloat16())


@fault("float16 COO + COO is refused", "The dense sum")
def half_add(device: str) -> None:
    a, b, _ = (m.half() for m in matrices(device))
    same(a.to_sparse() + b.to_sparse(), a + b)


@fault("COO + dense is refused", "The same as dense + COO")
def add_dense_on_the_right(device: str) -> None:
    a, b, _ = matrices(device)
    same(a.to_sparse() + b, a + b)


@fault("CSC + CSC is refused", "The dense sum", unsafe=True)
def add_csc(device: str) -> None:
    a, b, _ = matrices(device)
    same(a.to_sparse_csc() + b.to_sparse_csc(), a + b)


@fault("BSR + BSR is refused", "The dense sum", unsafe=True)
def add_bsr(device: str) -> None:
    a, b, _ = matrices(device)
    same(a.to_sparse_bsr((2, 2)) + b.to_sparse_bsr((2, 2)), a + b)


@fault("CSR + its own transpose is refused", "The dense sum", unsafe=True)
def add_transpose(device: str) -> None:
    a, _, _ = matrices(device)
    same(a.to_sparse_csr() + a.to_sparse_csr().t(), a + a.t())


@fault("CSR - CSR is refused", "The dense difference")
def sub_csr(device: str) -> None:
    a, b, _ = matrices(device)
    same(a.to_sparse_csr() - b.to_sparse_csr(), a - b)


@fault("Vectors cannot scale the rows or columns of CSR", "Dense broadcasting")
def mul_csr_by_vectors(device: str) -> None:
    a, _, _ = matrices(device)
    scale = tensor([3, 1, -2, 4], device)
    same(scale[:, None] * a.to_sparse_csr() * scale, scale[:, None] * a * scale)


@fault("reduce='amax' refuses COO", "The maximum over stored entries, or 0 without any")
def reduce_coo(device: str) -> None:
    a, _, _ = matrices(device)
    x = tensor([[-1], [-2], [-3], [-4]], device)
    same(torch.sparse.mm(a.to_sparse(), x, "amax"), [[-2], [0], [-1], [-18]])


@fault("Batched CSR @ dense batch is refused", "The dense product, in `sparse_mode()`")
def product_of_batches(device: str) -> None:
    a, _, x = (torch.stack([m, m.flip(0)]) for m in matrices(device))
    with opted_in():
        same(a.to_sparse_csr() @ x, a @ x)


@fault("One COO matrix @ dense batch is refused", "Batches broadcast, in `sparse_mode()`")
def product_broadcasts(device: str) -> None:
    a, _, x = matrices(device)
    batch = torch.stack([x, -x, x + 2])
    with opted_in():
        same(a.to_sparse() @ batch, a @ batch)
