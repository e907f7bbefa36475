"""The one question about a CPU tensor that the table of stock's calls cannot answer in Python."""

from .._torch.library import quickest
from .schemas import LIBRARY

# Runs below autograd. It is False for a bad index, and for a form that the fast paths do not take.
LIBRARY.define("_whole_is_canonical(Tensor a) -> bool")
is_canonical = quickest("sparsefix::_whole_is_canonical")
