"""The samplers behind `SparseTensor` and ``torch.ops.torch_sparse``."""

import pytest
import torch
from torch import tensor

from torchsparsefix.compat import SparseTensor
from torchsparsefix.compat._stand_ins import operators

operators.register()
OPS = torch.ops.torch_sparse


@pytest.fixture
def a():
    """A graph whose degrees run from 0 to 39, and whose values number its entries."""
    stored = torch.rand(40, 40).argsort(1) < torch.arange(40)[:, None]
    a = SparseTensor.from_dense(stored)
    return a.set_value(torch.arange(a.nnz()))


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("count", [-1, 0, 3, 50])
def test_a_sampled_hop_holds_real_edges_in_the_right_number(a, count, replace):
    subset = tensor([39, 0, 2, 7, 20])
    sampled, nodes = a.sample_adj(subset, count, replace)
    row, col, entry = sampled.coo()
    assert torch.equal(nodes[:5], subset) and len(nodes.unique()) == len(nodes) == sampled.size(1)
    assert torch.equal(torch.stack([subset[row], nodes[col]]), torch.stack(a.coo()[:2])[:, entry])
    wanted = subset if count < 0 else (subset > 0) * count if replace else subset.clamp(max=count)
    assert torch.equal(sampled.storage.rowcount(), wanted)
    assert replace or sampled.is_coalesced()


@pytest.mark.parametrize(("degree", "replace"), [(5, False), (13, False), (5, True)])
def test_every_neighbour_is_equally_likely_and_the_seed_decides(degree, replace):
    def draw():
        graph = tensor([0, degree]), torch.arange(degree)
        return OPS.sample_adj(*graph, torch.zeros(4000, dtype=torch.long), 3, replace)[3]

    torch.manual_seed(0)
    first, second = draw(), draw()
    assert ((first.bincount() * degree / len(first) - 1).abs() < 0.12).all()
    torch.manual_seed(0)
    assert torch.equal(draw(), first) and not torch.equal(first, second)


def test_the_cost_follows_the_sample():
    """The graph has 2**40 nodes and as many edges, in no memory: node 0 has them all."""
    edges = 1 << 40
    colptr, row = tensor([0, edges]), torch.zeros((), dtype=torch.long).expand(edges)
    nodes, _, _, chosen = OPS.neighbor_sample(colptr, row, tensor([0]), [4, 4], False, True)
    assert nodes.tolist() == [0] and len(chosen.unique()) == 4
    offsets = torch.zeros((), dtype=torch.long).expand(edges)
    assert OPS.random_walk(offsets, row, tensor([edges - 2]), 1).tolist() == [[edges - 2] * 2]


def test_nodes_are_numbered_as_they_are_found_and_visited_once():
    colptr, row = tensor([0, 2, 3, 5, 6]), tensor([3, 2, 0, 0, 1, 2])
    found = OPS.neighbor_sample(colptr, row, tensor([0]), [-1, -1], False, True)
    want = [[0, 3, 2, 1], [1, 2, 2, 0, 3], [0, 0, 1, 2, 2], [0, 1, 5, 3, 4]]
    assert [x.tolist() for x in found] == want
    induced = OPS.neighbor_sample(colptr, row, tensor([0]), [-1], False, False)
    assert [x.tolist() for x in induced] == [[0, 3, 2], [1, 2, 2, 0], [0, 0, 1, 2], [0, 1, 5, 3]]


def test_a_hop_over_many_types_starts_from_the_nodes_of_the_hop_before():
    kinds = [("a", "to", "b"), ("b", "to", "a")]
    colptr = {"a__to__b": tensor([0, 1, 2]), "b__to__a": tensor([0, 1, 2])}
    row = {"a__to__b": tensor([1, 0]), "b__to__a": tensor([0, 1])}
    counts = dict.fromkeys(colptr, [1, 1])
    for hops, want in ((1, {"a": [1], "b": [0]}), (2, {"a": [1], "b": [0, 1]})):
        nodes, sources, *_ = OPS.hetero_neighbor_sample(
            ["a", "b"], kinds, colptr, row, {"b": tensor([0])}, counts, hops, False, True
        )
        assert {kind: x.tolist() for kind, x in nodes.items()} == want
        assert len(sources["b__to__a"]) == hops - 1


def test_walks_follow_edges_and_stay_at_a_dead_end(a):
    stored = a.set_value(None).to_dense().bool()
    stored[0, 0] = True
    walks = a.random_walk(torch.arange(40), 5)
    assert walks.shape == (40, 6) and stored[walks[:, :-1], walks[:, 1:]].all()
    assert stored[torch.arange(40)[:, None], a.sample(3)].all()


def test_a_subgraph_keeps_the_order_of_its_nodes(a):
    nodes = tensor([30, 4, 17, 39])
    sub, entries = a.saint_subgraph(nodes)
    assert torch.equal(sub.to_dense(), a.to_dense()[nodes][:, nodes])
    assert torch.equal(sub.storage.value(), entries)


def test_bad_input_is_named(a):
    def sample(colptr, row, hops=1):
        return OPS.neighbor_sample(
            tensor(colptr), tensor(row), tensor([0]), [1] * hops, False, True
        )

    for error, message, call in (
        (IndexError, "is 40, out of bounds for size 40", lambda: a.sample_adj(tensor([40]), 1)),
        (IndexError, r"start\[1\] is -1", lambda: a.random_walk(tensor([0, -1]), 1)),
        (IndexError, "is 40, out of bounds", lambda: a.saint_subgraph(tensor([40]))),
        (RuntimeError, r"\[0, 9\], which is no range", lambda: sample([0, 9], [0])),
        (IndexError, r"indices\[0\] is -3", lambda: sample([0, 1], [-3])),
        (IndexError, "is 7, out of bounds for size 1", lambda: sample([0, 1], [7], 2)),
        (NotImplementedError, "METIS", lambda: a.partition(2)),
    ):
        with pytest.raises(error, match=message):
            call()
