"""Which of PyTorch's derivative formulas is running, and what each one's calls are for.

A formula calls `cos` or `expand` for a purpose that the arguments do not show. A record lists its
variants for such calls under `in_formulas`, by the sets named here, and the gate picks one.
"""

from .._torch.state import running_formula as running  # noqa: F401

# These sum the gradient of a broadcast operand, which is dense if that operand is.
PRODUCT = frozenset({"Mul"})
QUOTIENT = frozenset({"Div"})
# This expands the gradient of a sum to the operand's shape.
SUM = frozenset({"Sum"})
# These add a gradient's rows into an empty tensor of the operand's shape.
INDEXING = frozenset({"Index", "IndexSelect"})
