"""Changing a layer's pattern, against a dense layer whose weights and moments are masked."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from torchsparsefix import optim, prepare
from torchsparsefix.nn import SparseLinear, densify, sparsify

from .common import A, B, dense_with

X = torch.arange(8.0).view(2, 4) / 8

OPTIMIZERS = {
    "SGD": lambda x: torch.optim.SGD(x, lr=0.1, momentum=0.9),
    "AdamW": lambda x: torch.optim.AdamW(x, lr=0.1, amsgrad=True),
    "fused Adam": lambda x: torch.optim.Adam(x, lr=0.1, fused=True),
    "Adagrad": lambda x: torch.optim.Adagrad(x, lr=0.1),
    "our SGD": lambda x: optim.SGD(x, lr=0.1, momentum=0.9),
    "our AdamW": lambda x: optim.AdamW(x, lr=0.1),
    "our Adagrad": lambda x: optim.Adagrad(x, lr=0.1),
    "RMSprop": lambda x: torch.optim.RMSprop(x, centered=True, momentum=0.5, foreach=True),
}


def step(layer, optimizer):
    optimizer.zero_grad()
    loss = (layer(X) - 1).square().sum()
    loss.backward()
    optimizer.step()
    return loss


def trained(make=OPTIMIZERS["AdamW"]):
    layer = SparseLinear(A)
    optimizer = make(layer.parameters())
    step(layer, optimizer)
    return layer, optimizer


def moments(layer, optimizer):
    return dense_with(layer.weight, optimizer.state_dict()["state"][0]["exp_avg"])


def by_loading(layer, mask, optimizer):
    twin = copy.deepcopy(layer)
    twin.rewire(mask)
    layer.load_state_dict(twin.state_dict())


CHANGES = {
    "rewire": SparseLinear.rewire,
    "rewire without the optimizer": lambda layer, mask, optimizer: layer.rewire(mask),
    "load_state_dict": by_loading,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_as_for_a_masked_dense_layer(name, change):
    sparse, mask = SparseLinear(A), A != 0
    dense, values = sparse.to_dense(), sparse.values
    dense.weight.register_hook(lambda grad: grad * mask)
    ours, theirs = (OPTIMIZERS[name](x.parameters()) for x in (sparse, dense))
    for chosen in (B != 0, (A + B) != 0, A > 2, A > 9, A >= 0, None):
        for _ in range(2):
            losses = step(sparse, ours), step(dense, theirs)  # their graphs outlive the change
        assert_close((losses[0], sparse.weight.to_dense()), (losses[1], dense.weight))
        if chosen is not None:
            CHANGES[change](sparse, mask := chosen, ours)
            for x in (dense.weight.data, *theirs.state[dense.weight].values()):
                x.mul_(mask if x.dim() else 1)
    assert sparse.values is values


@pytest.mark.parametrize("when", ["pre", "post"])
def test_an_optimizer_that_is_not_passed_follows_a_rewire_in_its_hook(when):
    (layer, optimizer), twin = trained(), trained()
    getattr(optimizer, f"register_step_{when}_hook")(lambda *_: layer.rewire(B))
    getattr(twin[1], f"register_step_{when}_hook")(lambda *_: twin[0].rewire(B, twin[1]))
    step(layer, optimizer)
    step(*twin)
    assert_close(moments(layer, optimizer), moments(*twin))


def test_a_weight_that_is_dropped_and_regrown_between_two_steps_has_no_moments():
    layer, optimizer = trained()
    before = moments(layer, optimizer)
    layer.rewire(A > 2)
    layer.rewire(A)
    assert_close(moments(layer, optimizer), before * (A > 2))


def test_rewire_takes_a_wrapper_that_only_forwards_to_an_optimizer():
    class Wrapper(torch.optim.Optimizer):  # as Accelerate's
        def __init__(self, inner):
            self.state, self.param_groups = inner.state, inner.param_groups

    layer, optimizer = trained()
    before = moments(layer, optimizer)
    layer.rewire(B, Wrapper(optimizer))
    assert_close(moments(layer, optimizer), before * (B != 0))


STORED = torch.sparse_coo_tensor([[3, 0, 0, 2], [0, 1, 1, 2]], [0.0, 1, -1, 5], (4, 4))
CHOSEN = torch.tensor([[0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0]]).bool()
MASKS = {
    "Boolean": lambda: CHOSEN,
    "numbers": lambda: CHOSEN * -0.5,
    "stored zeros and repeats": lambda: STORED,
    "CSC": lambda: CHOSEN.to_sparse_csc(),
    "stored false": lambda: CHOSEN.sparse_mask(torch.ones(4, 4).bool().to_sparse()),
    "prepared transpose": lambda: prepare(CHOSEN.T.to_sparse()).t(),
    "learnable": lambda: nn.Parameter(CHOSEN.float()),
}


@pytest.mark.parametrize("name", MASKS)
def test_any_mask_chooses_its_entries(name, device):
    layer = SparseLinear(A.to(device))
    layer(X.to(device)).sum().backward()
    layer.rewire(MASKS[name]())
    assert layer.col_indices.tolist() == [1, 2, 0] and layer.values.tolist() == [3, 0, 4]
    assert layer.values.grad.tolist() == [X[:, 1].sum(), 0, X[:, 0].sum()]


def test_blocks_come_from_the_mask_and_then_stay():
    layer, optimizer = trained()
    weight, before = layer.weight.to_dense().detach(), moments(layer, optimizer)
    left = torch.arange(4).expand(4, 4) < 2
    one_element = torch.arange(16).view(4, 4) == 9
    for mask, kept, size in (
        (left.to_sparse_bsc((2, 2)), left, (2, 2, 2)),
        (one_element, left & ~left.T, (1, 2, 2)),
        (left.to_sparse_bsr((4, 1)), left & ~left.T, (2, 4, 1)),
    ):
        layer.rewire(mask, optimizer)
        assert layer.values.shape == size
        assert_close(layer(torch.eye(4)).T, weight * kept)
        assert_close(moments(layer, optimizer), before * kept)
    step(layer, optimizer)


def test_a_refusal_changes_nothing():
    layer, optimizer = trained()
    before = copy.deepcopy((layer.state_dict(), optimizer.state_dict()["state"]))
    with pytest.raises(TypeError, match="'mask' must be a Tensor"):
        layer.rewire(B.tolist())
    with pytest.raises(RuntimeError, match=r"must have shape \(4, 4\)"):
        layer.rewire(B[1:], optimizer)
    with pytest.raises(RuntimeError, match="not a valid sparse tensor"):
        layer.rewire(torch.sparse_coo_tensor([[0], [9]], [1.0], (4, 4)), optimizer)
    with pytest.raises(ValueError, match="does not train this layer"):
        layer.rewire(B, trained()[1])
    with pytest.raises(RuntimeError, match="LBFGS cannot follow"):
        layer.rewire(B, torch.optim.LBFGS(layer.parameters()))
    optimizer.state[layer.values]["factor"] = torch.ones(2)
    with pytest.raises(RuntimeError, match="AdamW cannot follow"):
        layer.rewire(B, optimizer)
    del optimizer.state[layer.values]["factor"]
    assert_close((layer.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
def test_a_state_that_is_loaded_with_the_pattern_is_not_moved(order):
    source, saved = trained()
    source.rewire(B, saved)
    step(source, saved)
    layer, optimizer = trained()
    for target, origin in [(layer, source), (optimizer, saved)][::order]:
        target.load_state_dict(copy.deepcopy(origin.state_dict()))
    step(source, saved)
    step(layer, optimizer)
    assert_close(layer.values, source.values)


def test_a_pattern_that_is_swapped_in_for_an_evaluation_costs_no_moments():
    layer, optimizer = trained()
    before, state = moments(layer, optimizer), copy.deepcopy(layer.state_dict())
    layer.load_state_dict(SparseLinear(B).state_dict())
    layer(X)
    layer.load_state_dict(state)
    assert_close(moments(layer, optimizer), before)


def test_a_rewire_that_keeps_the_count_keeps_the_hooks_of_data_parallel():
    layer, calls = SparseLinear(A), []
    accumulator = torch.autograd.graph.get_gradient_edge(layer.values).node
    accumulator.register_hook(lambda *_: calls.append(1))
    layer.rewire(B)
    layer(X).sum().backward()
    assert calls == [1]


@pytest.mark.parametrize("mask", [B, torch.eye(4)], ids=["same count", "fewer"])
@pytest.mark.parametrize("change", ["rewire", "load_state_dict"])
def test_a_change_between_the_passes_is_refused(change, mask):
    for x, message in ((X, "pattern changed"), (X.clone().requires_grad_(), "inplace operation")):
        layer = SparseLinear(A)
        loss = layer(x).sum()
        CHANGES[change](layer, mask, None)
        with pytest.raises(RuntimeError, match=message):
            loss.backward()


def test_a_change_between_the_passes_is_refused_for_a_product_with_the_weight():
    layer = SparseLinear(A)
    loss = (X @ layer.weight.T).sum()
    layer.rewire(B)
    with pytest.raises(RuntimeError, match="pattern changed"):
        loss.backward()


def test_tied_values_are_refused():
    layer, other = SparseLinear(A), SparseLinear(A)
    other.values = layer.values
    with pytest.raises(RuntimeError, match="tied"):
        layer.rewire(B)


@pytest.mark.parametrize("change", CHANGES)
def test_training_goes_on_after_a_change_in_inference_mode(change):
    (layer, optimizer), twin = trained(), trained()
    twin[0].rewire(torch.eye(4), twin[1])
    with torch.inference_mode():
        CHANGES[change](layer, torch.eye(4), optimizer)
        optimizer.state_dict()
    step(layer, optimizer)
    step(*twin)
    assert_close(layer.values, twin[0].values)


@pytest.mark.sweep
def test_the_state_of_a_compiled_optimizer_follows():
    found = []
    for is_compiled in (True, False):
        layer = SparseLinear(A)
        optimizer = torch.optim.Adam(layer.parameters())
        if is_compiled:
            optimizer.step = torch.compile(optimizer.step, backend="eager")
        for dense in (A, A, B):
            layer.load_state_dict(SparseLinear(dense).state_dict())
            step(layer, optimizer)
        found.append(moments(layer, optimizer))
    assert_close(*found)


def test_densify_undoes_sparsify():
    shared = SparseLinear(A, torch.ones(4)).to_dense()
    model = nn.Sequential(shared, nn.Sequential(shared), SparseLinear(B).to_dense()).eval()
    model[2].requires_grad_(False)
    before, calls = copy.deepcopy(model), []
    handle = sparsify(model, 0.5)[2].register_forward_hook(lambda *_: calls.append(1))
    assert type(model[0]) is SparseLinear and densify(model) is model
    assert type(model[0]) is nn.Linear and model[0] is model[1][0] and not model[0].training
    assert [x.requires_grad for x in model.parameters()] == [True, True, False]
    assert_close((model.state_dict(), model(X)), (before.state_dict(), before(X)))
    handle.remove()
    model(X)
    assert calls == [1] and type(densify(SparseLinear(A))) is nn.Linear


@pytest.mark.parametrize("name", ["values", "bias"])
def test_densify_applies_the_masks_of_prune(name):
    layer = prune.l1_unstructured(SparseLinear(A, torch.arange(4.0)), name, 0.5)
    expected = layer(X)
    assert_close(densify(layer)(X), expected)


def test_sparsify_says_when_a_model_has_no_linear_layer():
    with pytest.warns(UserWarning, match="no layer to swap.*no nn.Linear"):
        sparsify(nn.Conv1d(2, 2, 1))
