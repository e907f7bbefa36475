"""The two exchanges of a sharded product: a few integers from every rank, and rows of any dtype."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = Any  # a ProcessGroup, or None for the default one; not every build of torch has the class

_MESSAGE_BYTES = 512


def _control_device(group: Group) -> str:
    return "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"


def gather_integers(mine: Sequence[int], group: Group) -> list[list[int]]:
    """Every rank's integers, of which each has equally many."""
    sent = torch.tensor(mine, dtype=torch.int64, device=_control_device(group))
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size(group))]
    dist.all_gather(received, sent, group)
    return torch.stack(received).tolist()


def gather_messages(mine: str, group: Group) -> list[str]:
    padded = mine.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    everyone = gather_integers(list(padded), group)
    return [bytes(message).decode(errors="replace").rstrip() for message in everyone]


def swap_counts(counts: Sequence[int], group: Group) -> list[int]:
    """Sends one integer to each rank, and returns the one that each rank sent here."""
    sent = torch.tensor(counts, dtype=torch.int64, device=_control_device(group))
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received.tolist()


class _SwapRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], take: list[int], group: Group) -> Tensor:
        ctx.way_back = take, send, group
        rows = rows.resolve_conj().resolve_neg().contiguous()
        received = rows.new_empty(sum(take), *rows.shape[1:])
        size = math.prod(rows.shape[1:]) * rows.element_size()
        take_bytes, send_bytes = ([count * size for count in counts] for counts in (take, send))
        dist.all_to_all_single(_bytes(received), _bytes(rows), take_bytes, send_bytes, group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _SwapRows.apply(grad, *ctx.way_back), None, None, None


def _bytes(contiguous: Tensor) -> Tensor:
    """Every backend carries bytes, and none carries every dtype."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def swap_rows(rows: Tensor, send: list[int], take: list[int], group: Group) -> Tensor:
    """Sends the next ``send[r]`` rows to each rank r, and stacks the ``take[r]`` that it sends.

    Gradients travel the same way back.
    """
    return _SwapRows.apply(rows, send, take, group)
