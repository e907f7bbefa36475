"""What a prepared matrix holds, in an object that its aliases share."""

import copy
from typing import Any

from torch import Tensor

from .._primitives.owned import OwnedPattern


class Contents:
    """A pattern and its values. When `copy_` changes the pattern, every alias has the new one.

    `values[True]` is the view that a transpose has, whose blocks are transposed too. Either view
    is None until an alias needs it. `is_borrowed` says that the values came from a tensor which may
    still be in use, and which could not follow to another pattern.
    """

    __slots__ = ("pattern", "values", "is_borrowed")

    def __init__(self, pattern: OwnedPattern, values: Tensor, is_flipped: bool) -> None:
        self.pattern, self.is_borrowed = pattern, False
        self.values: list[Any] = [None, values] if is_flipped else [values, None]

    def replace(self, pattern: OwnedPattern, values: Tensor, is_flipped: bool) -> None:
        """Hold another pattern, and its values as a matrix with this `is_flipped` sees them."""
        others = values.mT if values.dim() > 1 else values
        self.pattern, self.is_borrowed = pattern, False
        self.values = [others, values] if is_flipped else [values, others]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Contents":
        """Copy the values. A pattern never changes, so the copy shares it."""
        new = copy.copy(self)
        new.values = copy.deepcopy(self.values, memo)
        return new
