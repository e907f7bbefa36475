"""`SparseLinear` and `sparsify`, against dense layers with the same weights."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from torchsparsefix.nn import SparseLinear, sparsify

from .common import BLOCKS, CSR, matrix, randn


def pruned(model, amount=0.9):
    for layer in model.modules():
        if type(layer) is nn.Linear:
            prune.l1_unstructured(layer, "weight", amount)
    return model


def permanently_pruned(model):
    for layer in pruned(model).modules():
        if type(layer) is nn.Linear:
            prune.remove(layer, "weight")
    return model


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "Adagrad"])
def test_training_follows_the_masked_dense_layer(optimizer, device):
    dense = pruned(nn.Linear(12, 10).double().to(device))
    sparse, x = SparseLinear(dense.weight, dense.bias), randn(2, 5, 12, device=device)
    for layer in (dense, sparse):
        updater = getattr(torch.optim, optimizer)(layer.parameters(), lr=0.1)
        for _ in range(4):
            updater.zero_grad()
            layer(x).square().mean().backward()
            updater.step()
    back = sparse.to_dense()
    assert type(back) is nn.Linear
    assert_close((sparse(x), back(x)), (dense(x),) * 2)


@pytest.mark.parametrize("shape", [(6,), (0, 6), (2, 3, 6)])
@pytest.mark.parametrize("form", [CSR, BLOCKS], ids=str)
def test_layer_takes_any_batch_and_copies_its_weight(form, shape):
    (p, dense), x = matrix(form=form), randn(shape)
    layer = SparseLinear(p)
    p.values().zero_()
    assert_close(layer(x), x @ dense.T)
    assert_close(copy.deepcopy(layer).float()(x.float()), (x @ dense.T).float())
    assert layer.to("meta").weight.is_meta


def test_bad_arguments_are_named():
    with pytest.raises(RuntimeError, match="'weight' must be a floating-point"):
        SparseLinear(torch.eye(2).long())
    with pytest.raises(RuntimeError, match=r"bias must be a tensor of shape \(2,\)"):
        SparseLinear(torch.eye(2), torch.ones(3))
    with pytest.raises(ValueError, match="threshold"):
        sparsify(nn.Linear(2, 2), 90)


def test_sparsify_swaps_by_the_share_of_zeros():
    model = nn.Sequential(*(pruned(nn.Linear(7, 7), amount) for amount in (0.5, 0.8, 1.0)))
    model[1].weight_orig.data.mul_(2)  # as an optimizer's step does, after the last call
    model[1].weight_orig.requires_grad_(False)
    prune.l1_unstructured(model[1], "bias", 0.5)
    x, weight = torch.randn(3, 7), model[1].weight * 2
    assert sparsify(model.eval(), 0.8) is model
    assert [type(x) for x in model] == [nn.Linear, SparseLinear, SparseLinear]
    assert not (model[1].training or model[1].values.requires_grad)
    assert int((model[1].bias == 0).sum()) == 4
    assert_close(model[1](x), x @ weight.T + model[1].bias)
    with pytest.warns(UserWarning, match="no layer to swap.* under 79% zeros"):
        by_default = [type(sparsify(pruned(nn.Linear(7, 7), x))) for x in (0.7, 0.8, 0.9)]
    assert by_default == [nn.Linear, SparseLinear, SparseLinear]


def test_sparsify_keeps_ties_hooks_and_subclasses():
    class Scaled(nn.Linear):
        pass

    tied, hooked, reused, subclass = (kind(9, 9) for kind in [nn.Linear] * 3 + [Scaled])
    table = nn.Embedding(9, 9)
    table.weight = tied.weight
    hooked.register_forward_hook(lambda *_: None)
    model = nn.ModuleList([table, tied, hooked, subclass, reused, nn.Sequential(reused)])
    for layer in (tied, hooked, reused, subclass):
        nn.init.eye_(layer.weight)
    sparsify(model)
    assert list(model[:4]) == [table, tied, hooked, subclass]
    assert type(model[4]) is SparseLinear and model[5][0] is model[4]


@pytest.mark.parametrize("is_training", [True, False])
def test_transformer_encoder_keeps_working(is_training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    dense = permanently_pruned(nn.TransformerEncoder(layer, 2)).train(is_training)
    sparse, x = sparsify(copy.deepcopy(dense)), torch.randn(2, 5, 8)
    assert type(sparse.layers[1].linear2) is SparseLinear
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.set_grad_enabled(is_training):
        got, want = (model(x, src_key_padding_mask=padding)[~padding] for model in (sparse, dense))
    assert_close(got, want)
    if is_training:
        (got[:, 0].sum() + want[:, 0].sum()).backward()
        weight = dense.layers[0].linear1.weight
        assert_close(sparse.layers[0].linear1.values.grad, weight.grad[weight != 0])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("form", [CSR, BLOCKS], ids=str)
def test_checkpoint_loads_into_a_layer_with_another_pattern(form, assign):
    source = nn.Sequential(SparseLinear(matrix(form=form)[0], randn(4)))
    target, x = nn.Sequential(SparseLinear(torch.eye(4, 6).double(), randn(4))), randn(3, 6)
    values, old_graph, state = target[0].values, target(x), source.state_dict()
    assert all(type(x) is torch.Tensor and x.layout is torch.strided for x in state.values())
    target.load_state_dict(state, assign=assign)
    state["0.col_indices"].fill_(10**9)  # which the target has copied, even with `assign`
    source[0].col_indices.copy_(target[0].col_indices)
    assert (target[0].values is values) != assign and old_graph.requires_grad
    for model in (source, target):
        model(x).square().sum().backward()
    assert_close((target(x), target[0].values.grad), (source(x), source[0].values.grad))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("col_indices", lambda x: x + 6, "col_indices"),
        ("col_indices", lambda x: x.float(), "int32 or|int64|dtype"),
        ("crow_indices", lambda x: x.flip(0), "crow_indices"),
        ("crow_indices", lambda x: x[:-1], "crow_indices"),
        ("values", lambda x: x[1:], "values has shape"),
        ("shape", lambda x: x + 1, "has shape"),
        ("bias", lambda x: x[1:], "bias must be"),
        ("col_indices", lambda x: None, "go together"),
    ],
)
def test_bad_checkpoint_is_refused_and_changes_nothing(name, change, message):
    layer = SparseLinear(torch.eye(4, 6).double(), randn(4))
    before = copy.deepcopy(layer.state_dict())
    state = SparseLinear(matrix()[0], randn(4)).state_dict()
    state[name] = change(state[name])
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_per_sample_gradients_by_functional_call():
    layer, x = SparseLinear(matrix()[0], randn(4)), randn(3, 6)
    parameters = {name: x.detach() for name, x in layer.named_parameters()}
    gradient = torch.func.grad(lambda w, x: torch.func.functional_call(layer, w, x).square().sum())
    got = torch.vmap(gradient, (None, 0))(parameters, x)["values"]
    want = [torch.autograd.grad(layer(row).square().sum(), layer.values)[0] for row in x]
    assert_close(got, torch.stack(want))


def test_distributed_data_parallel_trains_it():
    dist, x = torch.distributed, randn(3, 6)
    layer = SparseLinear(matrix()[0], randn(4))
    (want,) = torch.autograd.grad(layer(x).sum(), layer.values)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(layer)
        for _ in range(2):
            parallel(x).sum().backward()
    finally:
        dist.destroy_process_group()
    assert_close(layer.values.grad, 2 * want)


def test_distributed_data_parallel_takes_a_buffer_that_it_does_not_broadcast():
    class Model(nn.Linear):
        def forward(self, x):
            return self.graph @ super().forward(x)

    dist, (p, dense), model = torch.distributed, matrix(), Model(3, 1).double()
    model.register_buffer("graph", p)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        parallel(randn(6, 3)).sum().backward()
        with pytest.raises(NotImplementedError, match="prepared matrix does not support"):
            nn.parallel.DistributedDataParallel(model)
    finally:
        dist.destroy_process_group()
    assert_close(model.bias.grad[0], dense.sum())


def test_a_mode_sees_the_calls_of_a_layer_and_of_a_product():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            return 2 * out if "matmul" in func.__name__ or func.__name__ == "linear" else out

    layer, x = SparseLinear(torch.eye(3)), torch.ones(3)
    weight = layer.weight
    with Doubling():
        results = layer(x), weight @ x
    assert [out.tolist() for out in results] == [[2, 2, 2]] * 2


def test_a_subclass_s_own_weight_is_used():
    class Negated(SparseLinear):
        weight = property(lambda self: -SparseLinear.weight.fget(self))

    assert Negated(torch.eye(3))(torch.ones(3)).tolist() == [-1, -1, -1]


@pytest.mark.parametrize("shape", [(3,), (2, 1), (2, 3, 1)])
def test_values_of_another_shape_are_refused(shape):
    layer = SparseLinear(torch.eye(2))
    layer.values = torch.nn.Parameter(torch.ones(shape))
    with pytest.raises(RuntimeError, match=r"'values' must have shape \(2,\)"):
        layer(torch.ones(2))


def test_an_exported_layer_trains():
    layer, x = SparseLinear(torch.rand(3, 4), torch.rand(3)), torch.rand(2, 4, requires_grad=True)
    exported = torch.export.export(layer, (x.detach(),)).run_decompositions().module()
    found, wanted = (
        torch.autograd.grad(module(x).square().sum(), (x, module.values, module.bias))
        for module in (exported, layer)
    )
    assert_close(found, wanted)
