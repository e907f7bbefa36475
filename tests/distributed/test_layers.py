"""`SparseLinear` under DDP, FSDP and distributed checkpoints, against the same layer alone."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from torchsparsefix.nn import SparseLinear

from ..prepared.common import A, B

pytestmark = [pytest.mark.sweep, pytest.mark.parametrize("ranks", [2], indirect=True)]

X = torch.arange(16.0).view(2, 2, 4) / 16


def _model(weight):
    return nn.Sequential(SparseLinear(weight, torch.ones(4)), SparseLinear(weight.flip(0)))


def _step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def _adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.1)


def _data_parallel(rank, size):
    model, alone = _model(B if rank else A), _model(A)  # the first rank's pattern is broadcast
    model(X)
    parallel, optimizers = nn.parallel.DistributedDataParallel(model), (_adam(model), _adam(alone))
    for mask in (B, A + B, A):
        for _ in range(2):
            _step(parallel, optimizers[0], X[rank])
            _step(alone, optimizers[1], X)
        assert_close(model.state_dict(), alone.state_dict())
        count = len(model[0].values)
        for layer, optimizer in zip((model[0], alone[0]), optimizers, strict=True):
            layer.rewire(mask, optimizer)
        if len(model[0].values) != count:
            del parallel
            parallel = nn.parallel.DistributedDataParallel(model)


def test_data_parallel_trains_and_rewires(ranks):
    ranks.run(_data_parallel)


def _sharded(model, kind):
    from torch.distributed import fsdp

    if kind == "fully_shard":
        return fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    return fsdp.FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), use_orig_params=kind == "original parameters"
    )


def _fully_sharded(rank, size, kind):
    model, alone = _sharded(_model(A), kind), _model(A)
    optimizers = _adam(model), _adam(alone)
    for _ in range(3):
        _step(model, optimizers[0], X[rank])
        _step(alone, optimizers[1], X)
    assert_close(model(X), alone(X))


@pytest.mark.parametrize("kind", ["fully_shard", "flat parameters", "original parameters"])
def test_fully_sharded_training(ranks, kind):
    ranks.run(_fully_sharded, kind)


def _sharded_values_keep_their_size(rank, size):
    model = _sharded(_model(A), "fully_shard")
    with pytest.raises(RuntimeError, match="sharded"):
        model[0].rewire(B)
    with pytest.raises(RuntimeError, match="sharded"):
        model.load_state_dict(_model(torch.eye(4)).state_dict())
    assert_close(model(X), _model(A)(X))


def test_sharded_values_keep_their_size(ranks):
    ranks.run(_sharded_values_keep_their_size)


def _checkpoint(rank, size, folder, is_sharded):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict as states

    runs = []
    for weight in (A, B):
        model = _sharded(_model(weight), "fully_shard") if is_sharded else _model(weight)
        runs.append((model, _adam(model)))
        _step(*runs[-1], X)
    names = "model", "optimizer"
    saved, loaded = (dict(zip(names, states.get_state_dict(*run), strict=True)) for run in runs)
    checkpoint.save(saved, checkpoint_id=folder)
    checkpoint.load(loaded, checkpoint_id=folder)
    assert_close(runs[1][0][0].col_indices, runs[0][0][0].col_indices)
    states.set_state_dict(
        *runs[1], model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    for run in runs:
        _step(*run, X)
    assert_close(runs[1][0](X), runs[0][0](X))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_distributed_checkpoint_brings_its_pattern(ranks, tmp_path, is_sharded):
    ranks.run(_checkpoint, tmp_path, is_sharded)
