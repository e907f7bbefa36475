"""Prepared matrices: tensors that own their pattern, as one more way into the operators' records.

| Module | Job |
|---|---|
| `matrix` | The tensor class, its link to autograd, and its way into `Parts` and back |
| `create` | `prepare`, which is also what a saved matrix calls as it is loaded |
| `entry` | The gate, for calls with a prepared operand |
| `short_paths` | The usual products on the CPU, without the gate |
| `functions` | PyTorch's Python calls: to a record, to the values, or to a plain copy |
| `kernels` | The ATen calls that autograd and `torch.func` make on it themselves |
"""

from . import entry, functions, kernels, matrix, short_paths
from .create import prepare

__all__ = ["prepare"]

matrix.ENTRIES.update(function=functions.call, kernel=kernels.call, direct=entry.direct)
matrix.ENTRIES.update(load=prepare, matmul=short_paths.SHORT_PATHS["matmul"])
