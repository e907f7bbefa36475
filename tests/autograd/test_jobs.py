"""Whole jobs in plain spelling. Each runs on a sparse matrix and on its dense twin."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from examples import graph_algorithms, minibatches

NODES = 30
LAYOUTS = {"coo": lambda a: a, "csr": torch.Tensor.to_sparse_csr}


def _graph(weights=None):
    """Raw edges, unsorted and with repeats. The last node has none."""
    edges = torch.randint(NODES - 1, (2, 120))
    return torch.sparse_coo_tensor(
        edges, torch.ones(120) if weights is None else weights, (NODES,) * 2
    )


def _is_dense(a):
    return a.layout is torch.strided


def _mm(a, x):
    return a @ x if _is_dense(a) else torch.sparse.mm(a, x)


def gcn(store):
    weights, x = torch.rand(120).requires_grad_(), torch.randn(NODES, 4, requires_grad=True)
    a = store(_graph(weights))
    a = a * (torch.rand(NODES, NODES) < 0.8)  # a dense twin cannot draw `dropout`'s numbers
    a = a + a.T + store(torch.eye(NODES).to_sparse())
    scale = a.sum(1).pow(-0.5)
    out = _mm(a * scale[:, None] * scale, x).relu()
    return out, torch.autograd.grad(out.square().sum(), (weights, x))


def attention(store):
    a = store(_graph().coalesce())
    x, left, right = (torch.randn(n, 4, requires_grad=True) for n in (NODES, 4, 4))
    if _is_dense(a):
        scores = F.leaky_relu((x @ left) @ (x @ right).T, 0.2)
        weights = scores.masked_fill(a == 0, -1e9).softmax(-1) * (a != 0)
    else:
        scores = torch.sparse.sampled_addmm(a, x @ left, (x @ right).T, beta=0)
        weights = torch.sparse.softmax(F.leaky_relu(scores, 0.2), -1)
    out = _mm(weights, x)
    return out, torch.autograd.grad(out.square().sum(), (x, left, right))


def sampled_neighbours(store):
    adjacency, features, labels = minibatches.communities()
    return minibatches.train(store(adjacency), features, labels)


def light_gcn(store):
    ratings = store((_graph() > 0).float())[:12]
    users, items = ratings.shape
    graph = torch.cat([F.pad(ratings, (users, 0)), F.pad(ratings.T, (0, items))])
    scale = graph.sum(1).clamp(min=1).rsqrt()
    graph = graph * scale * scale[:, None]
    table = torch.randn(users + items, 4, requires_grad=True)
    optimizer = torch.optim.SGD([table], lr=0.1)
    for seen, ids in DataLoader(TensorDataset(ratings, torch.arange(users)), 5, shuffle=True):
        mixed = (table + graph @ table + graph @ (graph @ table)) / 3
        scores = (mixed[ids] @ mixed[users:].T).log_softmax(1)
        optimizer.zero_grad()
        (-(seen.to_dense() * scores).sum()).backward()
        optimizer.step()
    return table


def pagerank(store):
    return graph_algorithms.pagerank(store(_graph()))


def search_and_triangles(store):
    a = store(_graph())
    return graph_algorithms.hops_from(a, 0), graph_algorithms.triangles(a + a.T)


def pruning(store):
    model = torch.nn.Module()
    start = torch.randn(8, 6) * (torch.rand(8, 6) < 0.7)
    model.weight = torch.nn.Parameter(store(start.to_sparse()))
    x, y = torch.randn(6, 20), torch.randn(8, 20)
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.3), []
    for threshold in (0.1, 0.2, 0.8):
        weight = model.weight * (model.weight != 0) if _is_dense(model.weight) else model.weight
        optimizer.zero_grad()
        F.mse_loss(_mm(weight, x), y).backward()
        optimizer.step()
        with torch.no_grad():
            pruned = (model.weight * (model.weight.abs() > threshold)).to_dense()
            model.weight.copy_(store(pruned.to_sparse()))
            history.append((F.mse_loss(model.weight @ x, y), copy.deepcopy(model)))
    model.load_state_dict(history[0][1].state_dict())
    return [loss for loss, _ in history], model.double().weight.detach().to_dense()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "job",
    [gcn, attention, sampled_neighbours, light_gcn, pagerank, search_and_triangles, pruning],
)
def test_job_matches_its_dense_twin(job, layout):
    results = []
    for store in (LAYOUTS[layout], torch.Tensor.to_dense):
        torch.manual_seed(0)
        results.append(job(store))
    assert_close(*results, rtol=1e-4, atol=1e-4)
