"""A pattern whose arrays nothing else can reach, so that what is known of it holds for good."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._torch.tracing import has_data, unobserved
from . import fused
from .backends import KERNELS, is_gpu
from .facts import DISORDERED, UNIQUE, VALID
from .pattern import COALESCED, Pattern

T = TypeVar("T")

INT32_MAX = 2**31 - 1

# A plan costs about as much as this many products with a vector, so it is built after as many.
_PRODUCTS_BEFORE_A_PLAN = 4


def index_dtype(*sizes: int) -> torch.dtype:
    """Return the narrowest index dtype that holds all these sizes."""
    return torch.int32 if all(size <= INT32_MAX for size in sizes) else torch.int64


class OwnedPattern(Pattern):
    """A valid compressed pattern that never changes. Its arrays must never be handed to a user."""

    __slots__ = ("derived", "vector_products")
    is_owned = True
    pointers: Tensor

    def __init__(
        self, pointers: Tensor, indices: Tensor, shape: tuple[int, ...], facts: int
    ) -> None:
        super().__init__(pointers, indices, shape, facts)
        self.derived: dict[Any, Any] = {}  # see `derive`
        self.vector_products = 0

    @staticmethod
    def copy_of(given: Pattern, device: torch.device | None = None) -> "OwnedPattern":
        """Copy a valid compressed pattern into the narrowest indices, and find its facts.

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
                    owned.derive("transposition", lambda: owned._transposed(True))[0]._measure()
        return owned

    def _measure(self) -> None:
        found = KERNELS["_check"](self.pointers, self.indices, self.shape, True)
        self.facts = found if found & DISORDERED else found | COALESCED

    def is_same(self, other: Pattern) -> bool:
        """Return True if `other` has these very arrays."""
        has_arrays = self.pointers is other.pointers and self.indices is other.indices
        return has_arrays and self.shape == other.shape

    def to(self, device: torch.device) -> "OwnedPattern":
        """Return this pattern on `device`."""
        if device == self.indices.device:
            return self
        if has_data(self.indices):
            return OwnedPattern.copy_of(self, device)
        moved = self.pointers.to(device), self.indices.to(device)
        return OwnedPattern(*moved, self.shape, self.facts)

    def can_keep(self) -> bool:
        """Return False in a trace or a CUDA graph, where new arrays hold nothing until it runs."""
        is_captured = self.indices.is_cuda and torch.cuda.is_current_stream_capturing()
        return has_data(self.indices) and not is_captured

    def derive(self, key: Any, build: Callable[[], T]) -> T:
        """Return `build()`, which depends on the pattern alone, and keep it under `key`."""
        if key not in self.derived:
            if not self.can_keep():
                return build()
            with unobserved():
                self.derived[key] = build()
        return self.derived[key]  # type: ignore[no-any-return]

    def keep_transposition(self, pointers: Tensor, indices: Tensor, order: Tensor) -> None:
        """Take over the arrays of an earlier `transposition`."""
        self.derived["transposition"] = self._flipped(pointers, indices), order

    def transposition(self) -> tuple["OwnedPattern", Tensor]:
        """Return the transposed pattern, and the source of each of its entries."""
        may_wait = not is_gpu(self.indices)
        return self.derive("transposition", lambda: self._transposed(may_wait))

    def places(self) -> Tensor:
        """Return the position of each entry in the transposition."""

        def build() -> Tensor:
            numbers = torch.arange(self.count, dtype=self.indices.dtype, device=self.indices.device)
            return torch.empty_like(numbers).index_copy_(0, self.transposition()[1], numbers)

        return self.derive("places", build)

    def _flipped(self, pointers: Tensor, indices: Tensor) -> "OwnedPattern":
        facts = COALESCED if self.facts & UNIQUE else VALID | DISORDERED
        return OwnedPattern(pointers, indices, self.shape[::-1], facts)

    def _transposed(self, may_wait: bool) -> tuple["OwnedPattern", Tensor]:
        """Build the transposition. A symmetric pattern lends it its own memory."""
        arguments = self.pointers, self.indices, self.shape, self.facts
        pointers, indices, order = KERNELS["_transpose"](*arguments)
        flipped = self._flipped(pointers, indices)
        if may_wait and has_data(indices) and not indices.is_meta and flipped.has_arrays_of(self):
            # Other tensors, or the compiler would merge two inputs that differ in the next call.
            flipped = self._flipped(self.pointers.detach(), self.indices.detach())
        return flipped, order

    def vector_plan(self) -> Tensor | None:
        """Count a product with a vector on the CPU, and return its plan once that pays."""
        self.vector_products += 1
        is_plannable = self.facts & UNIQUE and self.indices.dtype is torch.int32
        if self.vector_products <= _PRODUCTS_BEFORE_A_PLAN or not is_plannable:
            return None
        arguments = self.pointers, self.indices, self.shape, self.facts
        return self.derive("plan", lambda: fused.plan_columns(*arguments))
