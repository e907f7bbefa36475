"""Every way in which the package meets autograd.

| Module | Serves |
|---|---|
| `primitives`, `formulas` | A primitive on tracked values, which saves what its formulas name |
| `transforms` | A primitive under `torch.func`: the same formulas, with tangents and batches |
| `owned` | Products with a prepared matrix, whose backward pass uses its kept transposition |
| `fused` | The CPU's fused kernels: a linear layer, a product of blocks, softmax and attention |
| `tensors` | The step from a sparse tensor to its values and back, at both ends of an operator |
| `stock_calls` | Constructors and conversions, which PyTorch runs and we differentiate |
| `dense` | Dense results that get a sparse gradient; the warning of a huge dense one |
| `expanded` | A huge expanded factor, whose gradient is summed without being formed |
| `leaves` | CSC, BSR and BSC leaves, whose gradient PyTorch cannot store |

Any other call is differentiated by PyTorch's own formulas, which run on our kernels.
"""

from . import formulas, owned, primitives, transforms

primitives.register(formulas.FORMULAS)
transforms.register(formulas.FORMULAS)
owned.register()
