"""A pattern whose arrays nothing else can reach, so that what is known of it holds for good."""

import torch
from torch import Tensor

from .._torch.tracing import has_data, unobserved
from .backends import KERNELS, is_gpu
from .facts import DISORDERED, UNIQUE, VALID
from .pattern import COALESCED, Pattern

INT32_MAX = 2**31 - 1


def index_dtype(*sizes: int) -> torch.dtype:
    return torch.int32 if all(size <= INT32_MAX for size in sizes) else torch.int64


class OwnedPattern(Pattern):
    """A valid compressed pattern that never changes. Its arrays must never be handed to a user."""

    __slots__ = ("flipped",)
    is_owned = True
    pointers: Tensor

    def __init__(
        self, pointers: Tensor, indices: Tensor, shape: tuple[int, ...], facts: int
    ) -> None:
        super().__init__(pointers, indices, shape, facts)
        self.flipped: tuple[OwnedPattern, Tensor] | None = None

    @staticmethod
    def copy_of(given: Pattern, device: torch.device | None = None) -> "OwnedPattern":
        """Copies a valid compressed pattern into the narrowest indices, and measures it.

        A GPU gets the transposition now, since no later call may wait or differ from the next.
        """
        assert given.pointers is not None
        with unobserved():
            dtype = index_dtype(given.count, *given.shape)
            pointers, indices = (
                x.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
                for x in (given.pointers, given.indices)
            )
            owned = OwnedPattern(pointers, indices, tuple(given.shape), given.facts)
            if not indices.is_meta:
                owned._measure()
                if is_gpu(indices):
                    owned.transposition()[0]._measure()
        return owned

    def _measure(self) -> None:
        found = KERNELS["_check"](self.pointers, self.indices, self.shape, True)
        self.facts = found if found & DISORDERED else found | COALESCED

    def is_same(self, other: Pattern) -> bool:
        has_arrays = self.pointers is other.pointers and self.indices is other.indices
        return has_arrays and self.shape == other.shape

    def to(self, device: torch.device) -> "OwnedPattern":
        if device == self.indices.device:
            return self
        if has_data(self.indices):
            return OwnedPattern.copy_of(self, device)
        moved = self.pointers.to(device), self.indices.to(device)
        return OwnedPattern(*moved, self.shape, self.facts)

    def keep_transposition(self, pointers: Tensor, indices: Tensor, order: Tensor) -> None:
        facts = COALESCED if self.facts & UNIQUE else VALID | DISORDERED
        self.flipped = OwnedPattern(pointers, indices, self.shape[::-1], facts), order

    def transposition(self) -> tuple["OwnedPattern", Tensor]:
        """The transposed pattern, and the source of each of its entries. It is built once."""
        if self.flipped is not None:
            return self.flipped
        arguments = self.pointers, self.indices, self.shape, self.facts
        is_captured = self.indices.is_cuda and torch.cuda.is_current_stream_capturing()
        if has_data(self.indices) and not is_captured:
            with unobserved():
                self.keep_transposition(*KERNELS["_transpose"](*arguments))
            return self.transposition()
        passing = OwnedPattern(*arguments)  # since these arrays hold nothing until they are run
        passing.keep_transposition(*KERNELS["_transpose"](*arguments))
        return passing.transposition()
