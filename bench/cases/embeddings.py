"""A whole step on a large embedding table: lookup, backward pass and update."""

import importlib.util
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torchsparsefix

from ..harness.matrices import positive
from ..harness.results import OURS, STOCK
from ..harness.timing import Case, Contender, patched
from ..rivals.peers import Peers
from .operators import WIDTH

ROWS = 1_000_000
FBGEMM = "FBGEMM"
# The shape of a batch of ids. A matrix has a bag in each row.
BATCHES = {"ids-256": (256,), "ids-16384": (16_384,), "bags-2048x40": (2048, 40)}
# Ours by name, and the one of torch.optim's that takes the same steps.
OPTIMIZERS = {"SGD": "SGD", "Adagrad": "Adagrad", "Adam": "SparseAdam"}
_RATE, _BATCH_COUNT = 0.25, 16


def _fbgemm(rows: int, optimizer: str, ids: Tensor) -> tuple[Callable[[Tensor], Any], Tensor]:
    """Return the lookup of FBGEMM's table, whose backward pass updates it, and its weights."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    shape = rows, WIDTH, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    rule = getattr(fbgemm.OptimType, f"EXACT_{optimizer.upper()}")
    table = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [shape], optimizer=rule, learning_rate=_RATE
    )
    starts = torch.arange(len(ids) + 1) * ids[0].numel()
    return lambda ids: table(ids.view(-1), starts), table.split_embedding_weights()[0].zero_()


def table_step(
    device: str, peers: Peers, rows: int, batch: str, optimizer: str, is_fused: bool
) -> Case:
    """Step with `torchsparsefix.optim` if `is_fused`, and otherwise with the import alone.

    The row of rank r is looked up in proportion to r ** (-2/3), and successive batches differ. The
    weights climb from zero, so that no sum cancels.
    """
    ranks = (torch.rand(_BATCH_COUNT, *BATCHES[batch], dtype=torch.float64) ** 3 * rows).long()
    batches = torch.randperm(rows)[ranks].to(device).unbind()
    upstream = -positive(len(batches[0]), WIDTH, device=device)
    kind: Any = nn.Embedding if batches[0].dim() == 1 else partial(nn.EmbeddingBag, mode="sum")
    table = kind(rows, WIDTH, sparse=True, _weight=upstream.new_zeros(rows, WIDTH))
    touched, slots = batches[0].flatten().unique(return_inverse=True)
    terms = -upstream.repeat_interleave(batches[0][0].numel(), 0)
    descent = terms.new_zeros(len(touched), WIDTH).index_add_(0, slots, terms)
    # The first step of Adagrad and Adam has the same length for every element.
    expected = _RATE * (descent if optimizer == "SGD" else descent.sign())

    def contender(name: str, lookup: Any, weights: Tensor, updater: Any, **how: Any) -> Contender:
        turns = itertools.cycle(batches)

        def step() -> None:
            lookup(next(turns)).backward(upstream)
            if updater:
                updater.step()
                updater.zero_grad()

        return Contender(name, step, lambda _: weights.detach()[touched], **how)

    theirs = getattr(torch.optim, OPTIMIZERS[optimizer])
    ours = getattr(torchsparsefix.optim, optimizer) if is_fused else theirs
    contenders = [
        contender(OURS, table, table.weight, ours(table.parameters(), _RATE), context=patched),
        contender(STOCK, table, table.weight, theirs(table.parameters(), _RATE)),
    ]
    has_fbgemm = peers.members and importlib.util.find_spec("fbgemm_gpu")
    if is_fused and has_fbgemm and optimizer != "Adam":  # which it lacks on the CPU
        contenders.append(contender(FBGEMM, *_fbgemm(rows, optimizer, batches[0]), None))
    return Case(
        contenders, expected, reset=lambda: table.weight.detach().index_fill_(0, touched, 0)
    )
