"""The positions that a sparse tensor stores, with what is known about them."""

import torch
from torch import Tensor

from .facts import CANONICAL, FLAGGED

# What holds of a pattern that a primitive has sorted and summed.
COALESCED = CANONICAL | FLAGGED


def packed_copy(array: Tensor) -> Tensor:
    """Copy with contiguous strides. PyTorch's checker asks for them even with one element."""
    return array.clone(memory_format=torch.contiguous_format)


class Pattern:
    """Index arrays in one of the two forms of ``schemas.py``.

    `facts` grows as a call learns more, so that nothing is checked twice. The pattern of a user's
    tensor is made anew for each call, since a write through NumPy would make older facts stale.
    `is_fresh` says that no tensor uses these arrays, so a result may take them over.
    """

    __slots__ = ("pointers", "indices", "shape", "facts", "is_fresh")
    is_owned = False  # see ``owned.py``

    def __init__(
        self,
        pointers: Tensor | None,
        indices: Tensor,
        shape: tuple[int, ...],
        facts: int = 0,
        is_fresh: bool = False,
    ) -> None:
        self.pointers, self.indices, self.shape = pointers, indices, shape
        self.facts, self.is_fresh = facts, is_fresh

    @property
    def count(self) -> int:
        return self.indices.size(-1)

    def like(self, pointers: Tensor | None, indices: Tensor, facts: int = COALESCED) -> "Pattern":
        """Make a pattern of this form and shape from the arrays that a primitive returned."""
        return Pattern(
            None if self.pointers is None else pointers, indices, self.shape, facts, True
        )

    def has_arrays_of(self, other: "Pattern") -> bool:
        """Return True if two patterns of one form list the same entries in the same order."""
        return self is other or (
            self.shape == other.shape
            and self.indices.shape == other.indices.shape
            and torch.equal(self.indices, other.indices)
            and (self.pointers is None or torch.equal(self.pointers, other.pointers))  # type: ignore[arg-type]
        )
