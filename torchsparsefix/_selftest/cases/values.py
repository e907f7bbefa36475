"""Valid calls that return wrong numbers, or crash."""

import torch

from ..case import Group, coo, csr, matrices, require, same, tensor

fault = Group("Wrong values and crashes")


@fault("COO + COO misreads expanded (stride 0) values", "The sum of their contiguous copies")
def add_expanded_values(device: str) -> None:
    row, rows = tensor([1, 2], device), [[4, 0, 2]]
    plain, expanded = coo(rows, row.repeat(3, 1), (5, 2)), coo(rows, row.expand(3, 2), (5, 2))
    for left in (plain, expanded):
        same(left + expanded, [[2, 4], [0, 0], [2, 4], [0, 0], [2, 4]])
    blocks = coo([[0, 1], [1, 0]], tensor(3, device).expand(2, 2, 3), (2, 2, 2, 3))
    same(blocks + blocks, tensor([[0, 6], [6, 0]], device)[..., None, None].expand(2, 2, 2, 3))


@fault(
    "to_dense of one strided hybrid entry writes too much",
    "Only the entry's own row is filled",
    unsafe=True,
)
def to_dense_one_strided_entry(device: str) -> None:
    values = tensor([[5, 6], [7, 8], [9, 1]], device)[::3]
    same(coo([[0]], values, (3, 2)), [[5, 6], [0, 0], [0, 0]])


@fault("COO @ COO ignores the strides of indices (edges.t())", "The dense product")
def product_strided_indices(device: str) -> None:
    a, b, _ = matrices(device)
    edges = a.nonzero().contiguous()
    same(coo(edges.t(), a[a != 0], (4, 4), is_coalesced=True) @ b.to_sparse(), a @ b)


@fault("addmm with a COO matrix ignores conj() on the dense one", "The conjugate is used")
def addmm_conjugate(device: str) -> None:
    a = tensor([[2j, 0], [0, 1]], device, torch.complex64)
    x = tensor([[1 + 1j], [3j]], device, torch.complex64)
    same(torch.addmm(torch.zeros_like(x), a.to_sparse(), x.conj()), [[2 + 2j], [-3j]])


@fault("addmm(beta=0) with an empty COO matrix keeps NaN", "`beta=0` ignores the addend")
def addmm_beta_zero(device: str) -> None:
    a, _, x = matrices(device)
    same(torch.addmm(x * torch.nan, (a * 0).to_sparse(), x, beta=0), x * 0)


@fault("add(CSR, dense, alpha=) scales the wrong operand", "`alpha` scales the second operand")
def add_alpha(device: str) -> None:
    a, b, _ = matrices(device)
    for sparse in (a.to_sparse_csr(), a.to_sparse_csc()):
        same(torch.add(sparse, b, alpha=3), a + 3 * b)


@fault("COO * dense does not broadcast a sparse size of 1", "Dense broadcasting")
def mul_broadcast(device: str) -> None:
    a, b, _ = matrices(device)
    for thin in (a[2:3], a[:, :1]):
        same(thin.to_sparse() * (b + 1), thin * (b + 1))


@fault("Duplicates are promoted first: True + True counts as 2", "They sum in their own dtype")
def duplicates_before_promotion(device: str) -> None:
    mask = coo([[1, 1, 1]], tensor([1, 1, 1], device, torch.bool), (2,))
    same(mask * tensor([4, 7], device), [0, 7])
    same(tensor([4, 7], device) + mask, [4, 8])


@fault("mul drops entries of a CSR @ CSR result", "The dense result")
def mul_after_product(device: str) -> None:
    a, b, _ = matrices(device)
    product = a.to_sparse_csr() @ b.to_sparse_csr()
    for factor in (b + 1, (b + 1).to_sparse_csr()):
        same((product * factor).to_dense(), (a @ b) * (b + 1))


@fault("torch.sparse.mm(CSC, CSC) loses its values", "The dense product", unsafe=True)
def product_of_csc(device: str) -> None:
    a, b, _ = matrices(device)
    same(torch.sparse.mm(a.to_sparse_csc(), b.to_sparse_csc()), a @ b)


@fault("mul drops entries of CSR with unsorted columns (SciPy)", "The order does not matter")
def mul_unsorted_columns(device: str) -> None:
    unsorted = csr([0, 3], [2, 1, 0], tensor([3, 4, 5], device), (1, 3))
    same((unsorted * tensor([[1, 2, 3]], device)).to_dense(), [[5, 8, 9]])


@fault("add loses entries of CSR with repeated columns (SciPy)", "Repeats mean their sum")
def add_repeated_columns(device: str) -> None:
    repeated = csr([0, 3], [1, 1, 1], tensor([3, 4, 5], device), (1, 3))
    same((repeated + tensor([[1, 2, 3]], device).to_sparse_csr()).to_dense(), [[1, 14, 3]])


@fault("coalesce stops counting at 256 in bfloat16", "Sums are formed wide and rounded once")
def coalesce_half_precision(device: str) -> None:
    for dtype in (torch.bfloat16, torch.float16):
        ones = torch.ones(4096, dtype=dtype, device=device)
        same(coo([[1] * 4096], ones, (2,)).coalesce(), tensor([0, 4096], device, dtype))


@fault("coalesce drifts over many float32 duplicates", "As accurate as a dense sum")
def coalesce_drift(device: str) -> None:
    values = torch.full((300_000,), 0.7, device=device)
    total = coo(values.long()[None], values, (1,)).coalesce().values().item()
    require(abs(total - 210_000) < 2, f"got {total}, not 210000")


@fault("COO @ dense accumulates in bfloat16", "Sums are formed wide and rounded once")
def product_half_precision(device: str) -> None:
    ones = torch.ones(2, 768, dtype=torch.bfloat16, device=device)
    same(ones.to_sparse() @ ones.t(), [[768, 768], [768, 768]])


@fault("dense + hybrid CSR crashes", "The dense sum", unsafe=True)
def add_dense_to_hybrid(device: str) -> None:
    a, _, _ = matrices(device)
    dense = torch.stack([a, 3 * a], -1)
    hybrid = dense.to_sparse_csr(dense_dim=1)
    same(dense + hybrid, 2 * dense)
    same(hybrid + dense, 2 * dense)


@fault("COO * COO crashes on shapes with 2^32 elements", "The size of the shape does not matter")
def mul_huge_shape(device: str) -> None:
    a = coo([[9, 2], [4, 7]], tensor([3, 5], device), (2**15, 2**17))
    same((a * a).coalesce().values(), [25, 9])
