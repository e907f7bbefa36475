"""Results that store the wrong entries, or whose arrays are malformed."""

import torch

from ..._torch.arrays import coo_indices, coo_values
from ..case import Group, coo, matrices, same, tensor

fault = Group("Structure of results")


@fault("CSR * CSR stores zeros outside the intersection (Heat)", "It stores the intersection")
def mul_csr_intersection(device: str) -> None:
    a = tensor([[0, 0, 0], [4, 0, 0], [0, 3, 2]], device).to_sparse_csr()
    b = tensor([[0, 5, 0], [0, 0, 0], [6, 0, 7]], device).to_sparse_csr()
    product = a * b
    same(product.crow_indices(), [0, 0, 0, 1])
    same(product.col_indices(), [2])
    same(product.values(), [14])


@fault("CSR * CSR has unsorted or overlong arrays (MXNet)", "Sorted arrays of exact length")
def mul_csr_arrays(device: str) -> None:
    a = tensor([[0, 0, 4, 5, 6, 7, 0, 0]], device).to_sparse_csr()
    b = tensor([[0, 0, 0, 2, 3, 1, 8, 9]], device).to_sparse_csr()
    product = a * b
    same(product.crow_indices(), [0, 3])
    same(product.col_indices(), [3, 4, 5])
    same(product.values(), [10, 18, 7])


@fault("Uncoalesced COO * COO stores zeros outside the intersection", "It stores the intersection")
def mul_coo_intersection(device: str) -> None:
    a, b, _ = matrices(device)
    product = (coo(a.nonzero().t(), a[a != 0], (4, 4)) * b.to_sparse()).coalesce()
    same(product.indices(), [[0, 3], [3, 2]])
    same(product, a * b)


@fault("CSR @ CSR leaves columns unsorted", "Sorted columns, as PyTorch's invariants demand")
def product_sorted_columns(device: str) -> None:
    a, b, _ = matrices(device)
    same(a.to_sparse_csr() @ b.to_sparse_csr(), a @ b)


@fault("Hybrid CSR + CSR loses its dense dimension", "The dense sum", unsafe=True)
def add_hybrid_csr(device: str) -> None:
    a, b, _ = (torch.stack([m, 2 * m, -m], -1) for m in matrices(device))
    same(a.to_sparse_csr(dense_dim=1) + b.to_sparse_csr(dense_dim=1), a + b)


@fault("Batched CSR + CSR loses its batch dimension", "The dense sum", unsafe=True)
def add_batched_csr(device: str) -> None:
    a, b, _ = (torch.stack([m, m.flip(0)]) for m in matrices(device))
    same(a.to_sparse_csr() + b.to_sparse_csr(), a + b)


@fault(
    "Embedding gradients accumulate to other entries than expected",
    "They are concatenated, as PyTorch's own tests expect",
)
def embedding_gradients_concatenate(device: str) -> None:
    first = [5, 0, 8]
    for second in (first, [6, 0, 8]):
        table = torch.nn.Embedding(12, 2, sparse=True, device=device)
        for words in (first, second):
            table(tensor(words, device, torch.int64)).sum().backward()
        grad = table.weight.grad
        assert grad is not None
        same(coo_indices(grad), [first + second])
        same(coo_values(grad), [[1, 1]] * 6)
