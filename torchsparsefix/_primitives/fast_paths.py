"""The commonest calls on the CPU, each as one native call on PyTorch's own tensors.

Below a few thousand entries the Python around a primitive costs more than the primitive. These run
outside autograd, and return None or False for operands that they do not serve.
"""

from .._torch.library import Kernel, quickest
from .schemas import LIBRARY


def _define(name: str, parameters: str, result: str = "Tensor?") -> Kernel:
    LIBRARY.define(f"_fast_{name}({parameters}) -> {result}")
    return quickest(f"sparsefix::_fast_{name}")


_ONE, _TWO, _INTO = "Tensor a", "Tensor a, Tensor b", "Tensor(a!) out"

assemble = _define(
    "assemble",
    "int layout, Tensor? pointers, Tensor indices, Tensor values, int[] shape, int facts, "
    "bool is_fresh",
    "Tensor",
)
add = _define("add", f"{_TWO}, float alpha")
add_ = _define("add_", f"{_INTO}, Tensor b, float alpha", "bool")
mul = _define("mul", _TWO)
scale = _define("scale", f"{_ONE}, Tensor? dense, float number, bool divides")
is_canonical = _define("is_canonical", _ONE, "bool")  # False for a bad index too
mask = _define("mask", _TWO)
to_dense = _define("to_dense", _ONE)
coalesce = _define("coalesce", _ONE)
to_coo = _define("to_coo", _ONE)
to_csr = _define("to_csr", _ONE)
embedding_gradient = _define("embedding_gradient", "Tensor grad, Tensor ids, int rows")
mm = _define("mm", _TWO)
mv = _define("mv", _TWO)
mean = _define("mean", _TWO)
extreme = _define("extreme", f"{_TWO}, bool minimum")
bmm = _define("bmm", _TWO)
sum_along = _define("sum", f"{_ONE}, int dim")
softmax = _define("softmax", f"{_ONE}, int dim, bool log")
line = _define("line", f"{_ONE}, int dim, int index")
take = _define("take", f"{_ONE}, int dim, Tensor index")
triangular_solve = _define("triangular_solve", f"{_TWO}, bool upper, bool transpose, bool unit")
