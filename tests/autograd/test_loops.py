"""Whole training loops, each beside the same model run dense."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from torchsparsefix import ops, sparse_mode

from ..support.samples import FLOATS, PLAIN_FORMS, assert_equal, decode, seeded, sparse_sample

HALVES = [torch.bfloat16, torch.float16]


def tables(kind, device, dtype=torch.float32):
    sparse = kind(20, 4, sparse=True, device=device, dtype=dtype)
    dense = copy.deepcopy(sparse)
    dense.sparse = False
    return sparse, dense


def train(table, optimizer, steps=12, between=lambda table: None, every_row=False):
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(2):
            ids = torch.randint(20, (2, 3), generator=generator)
            ids = torch.cat([ids.flatten(), torch.arange(20)]).view(2, -1) if every_row else ids
            table(ids.to(table.weight.device)).square().sum().backward()
        between(table)
        optimizer.step()
    return table.weight


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradients_accumulate_in_every_float_type(kind, dtype, device):
    sparse, dense = tables(kind, device, dtype)
    for ids in torch.randint(20, (40, 2, 4), device=device):
        for table in (sparse, dense):
            table(ids).sum().backward()
    assert sparse.weight.grad.is_sparse and sparse.weight.grad._nnz() <= 20
    assert_equal(sparse.weight.grad, dense.weight.grad)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.9},
        {"momentum": 0.5, "nesterov": True},
        {"weight_decay": 0.1, "momentum": 0.5},
    ],
    ids=str,
)
def test_sgd(kind, options, foreach, device):
    weights = (
        train(table, torch.optim.SGD(table.parameters(), 0.05, foreach=foreach, **options))
        for table in tables(kind, device)
    )
    assert_close(*weights)


def test_momentum_buffer_stays_bounded(device):
    table, _ = tables(nn.Embedding, device)
    optimizer = torch.optim.SGD(table.parameters(), 0.01, momentum=0.9)
    train(table, optimizer, steps=100)
    assert optimizer.state[table.weight]["momentum_buffer"]._nnz() <= 20


def test_adagrad_and_sparse_adam(device):
    weights = (
        train(t, torch.optim.Adagrad(t.parameters(), 0.1)) for t in tables(nn.Embedding, device)
    )
    assert_close(*weights)
    sparse, dense = tables(nn.Embedding, device)  # the two Adams agree when every row is used
    got = train(sparse, torch.optim.SparseAdam(sparse.parameters(), eps=1e-20), every_row=True)
    assert_close(got, train(dense, torch.optim.Adam(dense.parameters(), eps=1e-20), every_row=True))


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    "clip",
    [
        lambda p, foreach: nn.utils.clip_grad_norm_(p, 0.5, foreach=foreach),
        lambda p, foreach: nn.utils.clip_grad_norm_(p, 0.5, float("inf"), foreach=foreach),
        lambda p, foreach: nn.utils.clip_grad_norm_(p, 0.5, 1, foreach=foreach),
        lambda p, foreach: nn.utils.clip_grad_value_(p, 0.7, foreach=foreach),
        lambda p, foreach: p.grad.data.clamp_(-0.7, 0.7),
    ],
)
def test_clipping(clip, foreach, device):
    weights = (
        train(t, torch.optim.SGD(t.parameters(), 0.1), between=lambda t: clip(t.weight, foreach))
        for t in tables(nn.Embedding, device)
    )
    assert_close(*weights)


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: nn.utils.clip_grad_norm_(weights, 1.0),
        lambda weights: nn.utils.clip_grad_value_(weights, 1.5),
        lambda weights: [weight.grad.div_(4) for weight in weights],
        lambda weights: [weight.grad.data.mul_(4) for weight in weights],
    ],
)
def test_tables_whose_outputs_are_added_have_gradients_of_their_own(change, device):
    ids, grads = torch.tensor([[0, 0, 1], [2, 3, 4]], device=device), []
    for pair in zip(tables(nn.Embedding, device), tables(nn.Embedding, device), strict=True):
        total = pair[0](ids[0]) + pair[1](ids[1])
        (total * torch.arange(4, device=device)).sum().backward()
        change([table.weight for table in pair])
        grads.append([table.weight.grad.to_dense() for table in pair])
    assert_close(*grads)


def test_clamp_that_would_move_the_zeros_is_refused():
    a = torch.eye(2).to_sparse()
    with pytest.raises(RuntimeError, match="zeros"):
        a.clamp_(0.5, 2)
    assert_equal(a, torch.eye(2))


def test_grad_scaler_unscales_and_skips(device):
    weights = []
    for table in tables(nn.Embedding, device):
        optimizer = torch.optim.SGD(table.parameters(), 0.1, momentum=0.5)
        scaler = torch.amp.GradScaler(device, init_scale=8.0)
        for factor in (1.0, float("inf"), 2.0):
            optimizer.zero_grad()
            scaler.scale(factor * table(torch.tensor([3, 5, 3], device=device)).sum()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(table.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 4
        weights.append(table.weight)
    assert_close(*weights)


@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
@pytest.mark.parametrize("input_shape", [(5, 6), (2, 5, 6)])
def test_pruned_linear_weight_trains(form, input_shape, device):
    sample = sparse_sample(seeded(form), form, (4, 6), torch.float64, "sorted", [], device)
    x, mask = torch.randn(input_shape, dtype=torch.float64, device=device), sample.stored.to(device)
    results = []
    for start in (sample.tensor, sample.dense.to(device)):
        weight, bias = nn.Parameter(start.clone()), nn.Parameter(x.new_ones(4))
        optimizer = torch.optim.SGD([weight, bias], 0.05, momentum=0.9, weight_decay=0.01)
        for _ in range(5):
            optimizer.zero_grad()
            with sparse_mode():
                used = weight * mask if weight.layout is torch.strided else weight
                F.linear(x, used, bias).square().mean().backward()
            nn.utils.clip_grad_norm_([weight, bias], 1.0)
            optimizer.step()
        results.append((weight.to_dense(), bias))
        assert weight.layout is start.layout
    assert_close(*results)


PRODUCTS = {
    "ops.spmm": ops.spmm,
    "sparse.mm": torch.sparse.mm,
    "sparse.addmm": lambda a, x: torch.sparse.addmm(torch.zeros(3, device=x.device), a, x),
    "sparse_mode": sparse_mode()(torch.matmul),
    "linear": sparse_mode()(lambda a, x: F.linear(x.t(), a).t()),
}


@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_autocast_lowers_the_product_and_restores_the_gradients(name, form, half, device):
    sample = sparse_sample(seeded(form), form, (4, 6), torch.float32, "repeated", [], device)
    for features in (half, torch.float32):
        a = sample.tensor.clone().requires_grad_()
        x = torch.randint(-3, 4, (6, 3), device=device, dtype=features).requires_grad_()
        with torch.autocast(device, half):
            out = PRODUCTS[name](a, x)
            out.sum().backward()
        assert_equal(out, (sample.dense @ x.detach().float().cpu()).to(half))
        assert_equal(a.grad, x.detach().float().sum(1).cpu() * decode(a)[1])
        assert_equal(x.grad, sample.dense.sum(0)[:, None].expand(6, 3).to(features))


@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
def test_autocast_reduces_half_features_with_a_float_matrix(form, reduce, half, device):
    matrix = sparse_sample(seeded(form), form, (4, 6), torch.float32, "sorted", [], device).tensor
    features = torch.randint(-3, 4, (6, 3), device=device)
    results = []
    for dtype in (half, torch.float32):
        a, x = matrix.clone().requires_grad_(), features.to(dtype).requires_grad_()
        with torch.autocast(device, half):
            out = torch.sparse.mm(a, x, reduce)
        assert out.dtype is dtype  # two float32 operands stay so, as in stock
        out.sum().backward()
        results.append((out.float(), a.grad.to_dense(), x.grad.float()))
    assert_close(*results, rtol=2e-2, atol=2e-2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("name", ["gcn", "sage mean", "sage max", "gin"])
def test_pytorch_geometric_layer_matches_a_dense_model(name, layout, autocast):
    geometric = pytest.importorskip("torch_geometric.nn")
    adjacency = (torch.rand(30, 30) < 0.2).float().fill_diagonal_(0)
    adjacency[3] = 0
    degree = adjacency.sum(1, keepdim=True)

    def dense_layer(layer, x):
        if name == "gcn":
            scale = (degree + 1).rsqrt()
            return (scale * (adjacency + torch.eye(30)) * scale.t()) @ layer.lin(x) + layer.bias
        if name == "gin":
            return layer.nn(x + adjacency @ x)
        if name == "sage mean":
            pooled = adjacency @ x / degree.clamp_min(1)
        else:
            pooled = x.where(adjacency[:, :, None] > 0, -torch.inf).amax(1).where(degree > 0, 0)
        return layer.lin_l(pooled) + layer.lin_r(x)

    if name == "gcn":
        layer = geometric.GCNConv(8, 8)
    elif name == "gin":
        layer = geometric.GINConv(nn.Linear(8, 8))
    else:
        layer = geometric.SAGEConv(8, 8, aggr=name.split()[1])
    model = nn.ModuleList([nn.Linear(5, 8), layer])
    features, sparse, curves = torch.randn(30, 5), adjacency.to_sparse(layout=layout), []
    for apply in (lambda layer, x: layer(x, sparse), dense_layer):
        first, second = trained = copy.deepcopy(model)
        optimizer, losses = torch.optim.SGD(trained.parameters(), 0.02), []
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = apply(second, first(features)).float().square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(losses)
    assert curves[0] == pytest.approx(curves[1], rel=2e-2 if autocast else 1e-4)
    assert curves[0][-1] < curves[0][0]
