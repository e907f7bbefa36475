"""Every way in which the package meets autograd.

| Module | Serves |
|---|---|
| `primitives`, `formulas` | A primitive on tracked values, which saves what its formulas name |
| `tensors` | The step from a sparse tensor to its values and back, at both ends of an operator |
| `stock_calls` | Constructors and conversions, which PyTorch runs and we differentiate |
| `dense` | Dense results that get a sparse gradient; the warning of a huge dense one |
| `expanded` | A huge expanded factor, whose gradient is summed without being formed |
| `leaves` | CSC, BSR and BSC leaves, whose gradient PyTorch cannot store |

Any other call is differentiated by PyTorch's own formulas, which run on our kernels.
"""

from . import formulas, primitives

primitives.register(formulas.FORMULAS)
