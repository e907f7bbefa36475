"""A layer's values and pattern travel together through everything that handles a module's state."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.testing import assert_close

from torchsparsefix import prepare
from torchsparsefix._torch import memory
from torchsparsefix.nn import SparseLinear

from .common import A, B

X = torch.arange(8.0).view(2, 4)


@pytest.fixture
def layer():
    """A layer that has run, and so has checked its pattern and kept it."""
    layer = SparseLinear(A)
    layer(X)
    return layer


@pytest.mark.parametrize("other", [B, torch.eye(4), B.to_sparse_bsr((2, 2))])
def test_functional_call_takes_the_pattern_with_the_values(layer, other):
    state = SparseLinear(other).state_dict()
    assert_close(functional_call(layer, state, X), X @ other.to_dense().T)
    assert_close(layer(X), X @ A.T)


def test_stacked_layers_keep_their_patterns():
    layers = [SparseLinear(A), SparseLinear(B)]
    parameters, buffers = stack_module_state(layers)
    base = copy.deepcopy(layers[0]).to("meta")
    out = torch.vmap(lambda *state: functional_call(base, state, X))(parameters, buffers)
    want = torch.stack([layer(X) for layer in layers])
    assert_close(out, want)
    (out.square().sum() + want.square().sum()).backward()
    assert_close(parameters["values"].grad, torch.stack([x.values.grad for x in layers]))


WRITES = {
    "copy_": lambda old, new: old.copy_(new),
    "data": lambda old, new: old.data.copy_(new),
    "numpy": lambda old, new: old.numpy().__setitem__(..., new.numpy()),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_load_in_place_changes_the_pattern(layer, write):
    for dense in (B, A, B):
        saved = SparseLinear(dense).state_dict()
        for name, tensor in layer.state_dict().items():
            WRITES[write](tensor, saved[name])
        assert_close((layer(X), layer.weight.to_dense()), (X @ dense.T, dense))


def test_a_write_through_an_array_that_was_taken_earlier_is_noticed(layer):
    columns = layer.col_indices.numpy()
    layer(X)
    columns[0] = 99
    with pytest.raises(RuntimeError, match="no valid pattern.*col_indices"):
        layer(X)


def test_unsorted_buffers_are_refused_and_an_unsorted_checkpoint_is_sorted(layer):
    state = copy.deepcopy(layer.state_dict())
    for name in ("col_indices", "values"):
        state[name][:2] = state[name][:2].flip(0)
    with pytest.raises(RuntimeError, match="must be sorted"):
        functional_call(layer, state, X)
    layer.load_state_dict(state)
    assert_close(layer(X), X @ A.T)


def test_a_stamp_changes_with_any_write_and_with_no_read():
    """This rests on copy-on-write storage, which PyTorch does not promise."""
    tensor = torch.arange(4)
    memory.watch(tensor)
    stamp = memory.stamp(tensor)
    assert tensor.sum() == 6
    assert stamp is not None and memory.stamp(tensor) == stamp
    tensor.data[0] = 1
    assert memory.stamp(tensor) is None


def test_a_write_between_the_passes_does_not_reach_the_gradient(layer):
    x = X.clone().requires_grad_()
    loss = layer(x).sum()
    layer.col_indices.fill_(10**9)
    loss.backward()
    assert_close(x.grad[0], A.sum(0))


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_comes_back_from_the_meta_device(layer, assign):
    layer.to("meta")
    assert layer(X.to("meta")).shape == (2, 4)
    if not assign:
        layer.to_empty(device="cpu")
    layer.load_state_dict(SparseLinear(torch.eye(4)).state_dict(), assign=assign)
    assert_close(layer(X), X)


@pytest.mark.parametrize("first", ["cpu", "meta"])
def test_to_empty_keeps_the_pattern(layer, first):
    layer.to(first).to_empty(device="cpu")
    nn.init.ones_(layer.values)
    assert_close(layer.weight.to_dense(), A.sign())


def test_the_pattern_follows_parameters_that_were_moved_by_hand(layer):
    moved = {name: x.to("meta") for name, x in layer.named_parameters()}
    assert functional_call(layer, moved, X.to("meta")).shape == (2, 4)
    assert_close(layer(X), X @ A.T)


def test_no_cast_reaches_the_indices(layer):
    assert layer.type(torch.float64).col_indices.dtype is torch.int32
    assert_close(layer(X.double()), (X @ A.T).double())


def test_an_earlier_state_dict_survives_a_change_of_size(layer):
    before = layer.state_dict()
    layer.load_state_dict(SparseLinear(torch.eye(4)).state_dict())
    layer.load_state_dict(before)
    assert_close(layer(X), X @ A.T)


def test_a_loaded_pattern_drops_the_gradient_of_another(layer):
    layer(X).sum().backward()
    layer.load_state_dict(SparseLinear(2 * A).state_dict())
    assert layer.values.grad is not None
    layer.load_state_dict(SparseLinear(B).state_dict())
    assert layer.values.grad is None


def test_copies_are_independent(layer):
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        twin.load_state_dict(SparseLinear(B).state_dict())
        assert_close((twin(X), layer(X)), (X @ B.T, X @ A.T))


def test_a_layer_that_is_in_shared_memory_sees_writes(layer):
    layer.share_memory()
    assert_close(layer(X), X @ A.T)
    layer.load_state_dict(SparseLinear(B).state_dict())
    assert_close(layer(X), X @ B.T)


def test_a_layer_that_first_ran_in_inference_mode_trains():
    layer = SparseLinear(A)
    with torch.inference_mode():
        layer.load_state_dict(SparseLinear(torch.eye(4)).state_dict())
        layer(X)
    layer(X).sum().backward()
    assert_close(layer.values.grad, X.sum(0))


def test_a_layer_made_in_inference_mode_takes_other_patterns():
    with torch.inference_mode():
        layer = SparseLinear(A)
        for dense in (torch.eye(4), B):
            layer.load_state_dict(SparseLinear(dense).state_dict())
            assert_close(layer(X), X @ dense.T)


def test_values_made_in_inference_mode_serve_a_dense_gradient():
    with torch.inference_mode():
        p, layer, values = prepare(A.to_sparse()), SparseLinear(A), A[A != 0]
    for function in (lambda x: x @ p.T, lambda x: x @ p.with_values(values).T, layer):
        x = X.clone().requires_grad_()
        layer.requires_grad_(False)
        function(x).sum().backward()
        assert_close(x.grad[0], A.sum(0))


def test_a_checkpoint_that_is_mapped_from_a_file_loads(layer, tmp_path):
    torch.save(SparseLinear(B).state_dict(), tmp_path / "layer.pt")
    state = torch.load(tmp_path / "layer.pt", mmap=True)
    assert_close(functional_call(layer, state, X), X @ B.T)
    layer.load_state_dict(state, assign=True)
    assert_close(layer(X), X @ B.T)


def test_an_averaged_model_follows_the_layer(layer):
    average = torch.optim.swa_utils.AveragedModel(layer)
    for _ in range(2):
        average.update_parameters(layer)
        layer.values.data.mul_(3)
    assert_close(average(X), 2 * X @ A.T)


def test_an_average_that_rounds_the_pattern_is_told_the_way_out():
    layer = SparseLinear(torch.ones(1, 200))
    update = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9999)
    average = torch.optim.swa_utils.AveragedModel(layer, multi_avg_fn=update, use_buffers=True)
    for _ in range(2):
        average.update_parameters(layer)
    with pytest.raises(RuntimeError, match="use_buffers=False"):
        average(torch.ones(200))


@pytest.mark.sweep
def test_export_takes_any_batch():
    model, x = SparseLinear(torch.eye(8), torch.ones(8)), torch.randn(8, 8)
    shapes = ({0: torch.export.Dim("batch")},)
    assert_close(torch.export.export(model, (x[:5],), dynamic_shapes=shapes).module()(x), x + 1)
