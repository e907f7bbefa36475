"""Calls the operators by name, and leaves PyTorch's own kernels as they are.

This suits a library that should not change its users' PyTorch. Setting TORCHSPARSEFIX_AUTOPATCH=0
before the import has the same effect as `unpatch()` after it.
"""

import warnings

import torch

import torchsparsefix

torchsparsefix.unpatch()
warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
ops = torch.ops.sparsefix

a = torch.tensor([[1.0, 0.0, 2.0], [0.0, 3.0, 0.0]]).to_sparse_csr()
b = torch.tensor([[4.0, 5.0, 0.0], [0.0, 6.0, 0.0]]).to_sparse_coo()
x = torch.tensor([[1.0, -1.0], [2.0, -2.0], [3.0, -3.0]])

# Layouts mix freely, and dense operands broadcast.
print("add:", ops.to_dense(ops.add(a, b, alpha=10)).tolist())
print("mul:", ops.to_dense(ops.mul(a, b)).tolist())
print("scaled rows:", ops.to_dense(ops.mul(a, torch.tensor([[10.0], [100.0]]))).tolist())
print("spmm:", ops.spmm(a, x).tolist())
print("row maxima:", ops.spmm(a, x, reduce="amax").tolist())
print("sddmm:", ops.sddmm(a, x[:2], x.T).values().tolist())

indices, values = torch.tensor([[2, 0, 2]]), torch.tensor([1, 2, 3])
repeats = torch.sparse_coo_tensor(indices, values, (3,), check_invariants=True)
merged = ops.coalesce(repeats)
print("coalesce:", merged.indices().tolist(), merged.values().tolist())

# A sparse operand's gradient has that operand's layout and pattern.
(gradient,) = torch.autograd.grad(ops.spmm(a.requires_grad_(), x[:, 0]).sum(), a)
print("gradient:", gradient.layout, gradient.values().tolist())
