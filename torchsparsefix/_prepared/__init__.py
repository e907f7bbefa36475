"""Prepared matrices: tensors that own their pattern, and the sparse layer's use of them.

| Module | Job |
|---|---|
| `matrix` | The tensor class, its link to autograd, and its way into `Parts` and back |
| `contents` | The pattern and values, which a matrix's aliases share |
| `create` | `prepare`, which is also what a saved matrix calls as it is loaded |
| `functions` | PyTorch's Python calls: to the gate, to the values, or to an ordinary sparse copy |
| `kernels` | The ATen calls that autograd and `torch.func` make on it themselves |
| `writes` | In-place calls, and what makes a write through an alias arrive or raise |
| `buffers` | A pattern that a module keeps in buffers, which anything may change |
| `rewiring` | Moving values and an optimizer's state from one pattern to another |
"""

from . import functions, kernels, matrix
from .create import prepare
from .matrix import Prepared

__all__ = ["Prepared", "prepare"]

matrix.ENTRIES.update(function=functions.call, kernel=kernels.call)
matrix.ENTRIES.update(direct=functions.direct, matmul=functions.matmul, load=prepare)
