"""`torchsparsefix.optim` under DistributedDataParallel."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchsparsefix import optim


def _train(rank, size):
    alone = nn.Sequential(nn.EmbeddingBag(30, 4, sparse=True), nn.Linear(4, 2)).double()
    together = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    optimizers = [optim.AdamW(model.parameters(), lr=0.1) for model in (alone, together)]
    for ids in torch.randint(30, (3, size, 2, 3)):
        alone(ids.flatten(0, 1)).square().mean().backward()
        together(ids[rank]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(list(together.parameters()), list(alone.parameters()))


@pytest.mark.sweep
def test_ranks_train_as_one_process_does(ranks):
    ranks.run(_train)
