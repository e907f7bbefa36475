"""Every way in which the package meets autograd.

| Module | Serves |
|---|---|
| `node` | The one autograd node. It runs a `Rule`, a forward and a backward function. |
| `saving` | What a rule saves, and keeping index arrays from saved-tensor hooks |
| `products` | The rule of every product: SpMM, SDDMM, a vector, blocks and a linear layer |
| `primitives`, `formulas` | The rule of any other primitive, which saves what its formulas name |
| `fused` | The rules of the CPU's softmax and attention kernels |
| `rows` | The rules of the CPU's sums along a dimension, and of their adjoint |
| `tensors` | The step from a sparse tensor to its values and back, at both ends of an operator |
| `stock_calls` | Constructors and conversions, which PyTorch runs and we differentiate |
| `dense` | Dense results that get a sparse gradient; the warning of a huge dense one |
| `expanded` | A huge expanded factor, whose gradient is summed without being formed |
| `leaves` | CSC, BSR and BSC leaves, whose gradient PyTorch cannot store |
| `eigenpairs` | `torch.lobpcg` of a sparse matrix |
| `transforms` | A primitive under `torch.func`, which needs tangents and batching rules too |

Any other call is differentiated by PyTorch's own formulas, which run on our kernels.
"""

from . import eigenpairs, formulas, primitives, products, rows, transforms  # noqa: F401

primitives.register(formulas.FORMULAS, products.RECORDERS)
transforms.register()
products.register()
rows.register()
