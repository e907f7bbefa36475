"""Programs that name only PyTorch Geometric, torch_sparse and torch_scatter.

`test_install.py` runs these tests in a fresh process, since `install` must come before the imports.
"""

import importlib.util
import io
import sys
from unittest import mock

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import torchsparsefix

torchsparsefix.compat.install()
torchsparsefix.compat.install()

# ruff: noqa: E402
import torch_geometric as pyg
import torch_scatter
import torch_sparse
from torch_geometric import EdgeIndex, Index, loader, nn, utils
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.transforms import ToSparseTensor
from torch_sparse import SparseStorage, SparseTensor

pytestmark = pytest.mark.filterwarnings("ignore")


def graph(size=20):
    stored = (torch.rand(size, size) < 0.3).fill_diagonal_(False) | torch.eye(size).roll(
        1, 0
    ).bool()
    edge_index, y = stored.nonzero().T.contiguous(), torch.arange(size) % 3
    weight = torch.rand(edge_index.shape[1])
    return Data(torch.randn(size, 4), edge_index, y=y, edge_weight=weight, id=torch.arange(size))


def adjacency(data):
    return ToSparseTensor()(data).adj_t


def test_the_packages_look_installed():
    from torch_scatter.composite import scatter_softmax
    from torch_scatter.utils import broadcast
    from torch_sparse.matmul import spmm_max

    assert pyg.typing.WITH_TORCH_SPARSE and pyg.typing.WITH_TORCH_SCATTER
    assert importlib.util.find_spec("torch_sparse") and torch_sparse.__version__ == "0.6.18"
    assert scatter_softmax is torch_scatter.scatter_softmax and callable(torch_sparse.matmul)
    assert broadcast(tensor([0, 1]), torch.ones(2, 3), 0).shape == (2, 3)
    best, entry = spmm_max(SparseTensor.eye(2, 1), tensor([[-4.0]]))
    assert (best.tolist(), entry.tolist()) == ([[-4], [0]], [[0], [1]])
    index, value = torch_sparse.spadd(*torch_sparse.eye(2), *torch_sparse.eye(1), 2, 2)
    assert torch_sparse.to_torch_sparse(index, value, 2, 2).to_dense().tolist() == [[2, 0], [0, 1]]
    alias = a = SparseTensor.eye(2)
    a *= tensor([[2], [3]])
    assert alias.get_diag().tolist() == [2, 3]


def test_torch_scatter_has_its_operators():
    x, index, ptr = torch.randn(4, 2, requires_grad=True), tensor([0, 0, 2, 2]), tensor([0, 1, 4])
    for name, arguments in (
        ("scatter_max", (x, index, 0, None, 5)),
        ("scatter_mul", (x, index, 0, None, None)),
        ("segment_mean_coo", (x, index, None, None)),
        ("segment_min_csr", (x, ptr, None)),
        ("gather_csr", (x[:2], ptr, None)),
    ):
        got, want = (getattr(p, name)(*arguments) for p in (torch.ops.torch_scatter, torch_scatter))
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y[0].sum(), x, retain_graph=True) for y in (got, want)))
    out = torch.ones(3, 2)
    torch.ops.torch_scatter.scatter_sum(x, index, 0, out, None)
    assert_close(out, torch.ones(3, 2).index_add(0, index, x))


@pytest.mark.parametrize("shapes", [((3,), (3,)), ((3,), ()), ((2, 1), (3,))], ids=str)
def test_spmm_takes_values_by_batch_and_indices_as_a_pair(shapes):
    row, col = torch.randint(4, (9,)), torch.randint(5, (9,))
    value = torch.randn(*shapes[0], 9, requires_grad=True)
    x = torch.randn(*shapes[1], 5, 2, requires_grad=True)
    got = torch_sparse.spmm((row, col), value, 4, 5, x)
    want = utils.scatter(x[..., col, :] * value[..., None], row, -2, 4)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.sin().sum(), (value, x)) for y in (got, want)))
    assert SparseTensor.from_edge_index([row, col]) == SparseTensor(row=row, col=col)


def file_of_the_real_package(is_zip=True, **arrays):
    """Save objects with the real classes' names and attributes."""
    classes = {
        name: type(name, (), {"__module__": f"torch_sparse.{module}"})
        for name, module in (("SparseTensor", "tensor"), ("SparseStorage", "storage"))
    }
    matrix, storage = (cls() for cls in classes.values())
    unset = dict.fromkeys(["_rowptr", "_rowcount", "_colptr", "_colcount", "_csr2csc", "_csc2csr"])
    given = {"_row": tensor([0, 1]), "_col": tensor([2, 0]), "_value": tensor([5.0, 6.0])}
    vars(storage).update(unset | given | {"_sparse_sizes": (2, 3)} | arrays)
    matrix.storage, file = storage, io.BytesIO()
    with (
        mock.patch.object(sys.modules["torch_sparse.tensor"], "SparseTensor", type(matrix)),
        mock.patch.object(sys.modules["torch_sparse.storage"], "SparseStorage", type(storage)),
    ):
        torch.save(matrix, file, _use_new_zipfile_serialization=is_zip)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("weights_only", [True, False])
def test_files_of_the_real_package_load_and_are_checked(weights_only):
    def load(**arrays):
        return torch.load(file_of_the_real_package(**arrays), weights_only=weights_only)

    for arrays in (
        {},
        {"is_zip": False},
        {"_row": None, "_rowptr": tensor([0, 1, 2]), "_sparse_sizes": [2, 3]},
        {"_csr2csc": tensor([99, -5])},
    ):
        a = load(**arrays)
        assert type(a.storage) is SparseStorage and a.t().to_dense().tolist() == [
            [0, 6],
            [0, 0],
            [5, 0],
        ]
    for message, arrays in (
        ("is 3, out of bounds", {"_col": tensor([3, 0])}),
        ("disagree", {"_rowptr": tensor([0, 2, 2])}),
        ("one item for each", {"_value": torch.ones(3)}),
    ):
        with pytest.raises(RuntimeError, match=message):
            load(**arrays)
        with pytest.raises(RuntimeError, match=message):
            load(is_zip=False, **arrays).nnz()


def test_data_objects_transform_batch_and_come_apart():
    originals = [graph(size) for size in (5, 8, 3)]
    for x in originals:
        x.edge_attr = torch.randn(x.num_edges, 2)
    graphs = [ToSparseTensor("edge_attr")(x) for x in originals]
    batch = next(iter(loader.DataLoader(graphs, 3)))
    assert batch.adj_t == ToSparseTensor("edge_attr")(Batch.from_data_list(originals)).adj_t
    assert [x.adj_t for x in batch.to_data_list()] == [x.adj_t for x in graphs]
    assert batch.num_edges == batch.adj_t.nnz() and "adj_t=[16, 16, 2, nnz=" in repr(batch)
    assert batch.clone().to("cpu").detach().contiguous().share_memory_().adj_t == batch.adj_t
    assert pyg.profile.get_data_size(graphs[0]) > 0
    features = Data(x=SparseTensor.from_dense(originals[0].x))
    assert Batch.from_data_list([features] * 2).x.sizes() == [10, 4]


def test_utilities_take_a_sparse_tensor():
    data = graph()
    edges, adj = data.edge_index, adjacency(data).t()
    assert_close(utils.to_edge_index(adj), (edges, data.edge_weight))
    assert utils.homophily(adj, data.y) == utils.homophily(edges, data.y)
    assert utils.assortativity(adj) == utils.assortativity(edges)
    assert_close(utils.spmm(adj, data.x[None])[0], adj.to_dense() @ data.x)
    chain = SparseTensor(row=tensor([0, 1]), col=tensor([1, 2]), sparse_sizes=(3, 3))
    trimmed = utils.trim_to_layer(1, [1, 1, 1], [1, 1], torch.ones(3, 1), chain)[1]
    assert trimmed.to_dense().tolist() == [[0, 1], [0, 0]]


def test_utilities_give_what_they_give_without_torch_scatter():
    x, ptr, index = torch.randn(6, 2), tensor([0, 2, 2, 6]), tensor([0, 0, 2, 2, 2, 2])
    masked = x.index_fill(0, tensor([0, 1]), -torch.inf)

    def results():
        segments = [utils.segment(x, ptr, how) for how in ("sum", "mean", "min", "max")]
        best = utils._scatter.scatter_argmax(x[:, 0], index, dim_size=3)[::2]
        return segments, utils.softmax(masked, ptr=ptr), best

    with mock.patch.object(pyg.typing, "WITH_TORCH_SCATTER", False):
        want = results()
    assert_close(results(), want)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_edge_index_multiplies_and_converts(reduce, transpose):
    data = graph()
    edges, order = EdgeIndex(data.edge_index.int()).sort_by("col" if transpose else "row")
    value, x = data.edge_weight[order].requires_grad_(), data.x.requires_grad_()
    got = edges.matmul(x, value, reduce=reduce, transpose=transpose)
    targets, sources = edges.as_tensor().long().flip(0) if transpose else edges.as_tensor().long()
    want = utils.scatter(x[sources] * value[:, None], targets, 0, 20, reduce)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.square().sum(), (value, x)) for y in (got, want)))
    assert_close(edges.to_sparse_tensor(value).to_dense(), edges.to_dense(value))


def test_index_wrappers_are_taken_as_indices():
    data = graph()
    edges = EdgeIndex(data.edge_index, sort_order="row")
    assert SparseTensor.from_edge_index(edges) == SparseTensor.from_edge_index(data.edge_index)
    assert_close(torch_sparse.coalesce(edges, None, 20, 20)[0], data.edge_index)
    index, x = torch.randint(9, (2000,)), torch.randn(2000, 40)
    for reduce in ("mean", "max"):
        assert_close(
            *(torch_scatter.scatter(x, i, 0, reduce=reduce) for i in (Index(index), index))
        )


def test_models_give_the_same_with_either_adjacency():
    data = graph()
    edges, adj = data.edge_index, adjacency(data).set_value(None)
    for model, x in (
        (nn.GCN(4, 5, 2), data.x),
        (nn.GraphSAGE(4, 5, 2, aggr=["max", "std"]), data.x),
        (nn.GAT(4, 6, 2, heads=2), data.x),
        (nn.LabelPropagation(2, 0.5), data.y),
    ):
        assert_close(model(x, adj), model(x, edges))
    light = nn.LightGCN(20, 4, 2)
    assert_close(light.get_embedding(adj), light.get_embedding(edges))
    hidden, paths = nn.PANConv(4, 5, 2)(data.x, edges)
    assert nn.PANPooling(5)(hidden, paths)[0].shape == (10, 5)
    *_, i, j, k, _, _ = nn.models.dimenet.triplets(tensor([[0, 1, 1], [1, 2, 0]]), 3)
    assert (k.tolist(), j.tolist(), i.tolist()) == ([0], [1], [2])


def assert_edges_are_real(batch, data):
    edges = batch.edge_index if "edge_index" in batch else torch.stack(batch.adj_t.coo()[1::-1])
    assert edges.numel() and utils.to_dense_adj(data.edge_index)[0][tuple(batch.id[edges])].all()


def test_loaders_sample_real_edges():
    data = graph()
    for batches in (
        loader.NeighborLoader(data, [2, 2], batch_size=8, num_workers=1),
        loader.NeighborLoader(ToSparseTensor()(data), [2], batch_size=8, num_workers=1),
        loader.NeighborLoader(data, [2], batch_size=8, subgraph_type="induced"),
        loader.LinkNeighborLoader(data, [2], batch_size=64, neg_sampling_ratio=1.0),
        loader.GraphSAINTNodeSampler(data, 15, 2, sample_coverage=2, log=False),
        loader.GraphSAINTEdgeSampler(data, 8, 2, log=False),
        loader.GraphSAINTRandomWalkSampler(data, 4, 2, log=False),
    ):
        for batch in batches:
            assert_edges_are_real(batch, data)
    for _, nodes, hops in loader.NeighborSampler(data.edge_index, [2, 2], batch_size=8):
        for edges, ids, _ in hops:
            assert torch.equal(nodes[edges], data.edge_index[:, ids])


def test_loaders_sample_graphs_of_many_types():
    data, kinds = HeteroData(), [("user", "buys", "item"), ("item", "sold", "user")]
    data["user"].x, data["item"].x = torch.randn(9, 2), torch.randn(5, 2)
    edges = (torch.rand(9, 5) < 0.6).nonzero().T
    data[kinds[0]].edge_index, data[kinds[1]].edge_index = edges, edges.flip(0)
    for batches in (
        loader.NeighborLoader(data, [2, 2], input_nodes="user", batch_size=9),
        loader.LinkNeighborLoader(data, [2], edge_label_index=kinds[0], batch_size=45),
    ):
        for batch, kind in ((x, kind) for x in batches for kind in kinds):
            ends = [batch[kind[2 * side]].n_id[batch[kind].edge_index[side]] for side in (0, 1)]
            assert len(ends[0])
            assert torch.equal(torch.stack(ends), data[kind].edge_index[:, batch[kind].e_id])
    with pytest.raises(NotImplementedError, match="HGT sampling is left out"):
        next(iter(loader.HGTLoader(data, [2], "user")))


def test_what_is_left_out_says_so():
    data = graph()
    with pytest.raises(ImportError, match="METIS partitioning is left out"):
        loader.ClusterData(data, 2, log=False)
    with pytest.raises(NotImplementedError, match="Ego sampling is left out"):
        next(iter(loader.ShaDowKHopSampler(data, 1, 2)))
    with pytest.raises(NotImplementedError, match="TorchScript is left out"):
        torch.jit.script(torch_scatter.scatter_mean)


@pytest.mark.sweep
def test_a_scripted_layer_still_takes_an_edge_index():
    data, ptr = graph(), tensor([0, 5, 5, 20])
    for layer in (nn.GCNConv(4, 3), nn.SAGEConv(4, 3, "max")):
        file = io.BytesIO()
        torch.jit.save(scripted := torch.jit.script(layer), file)
        assert_close(scripted(data.x, data.edge_index), layer(data.x, data.edge_index))
        with pytest.raises(torch.jit.Error, match="TorchScript is left out"):
            scripted(data.x, adjacency(data))
    assert_close(
        torch.jit.script(utils.softmax)(data.x, None, ptr), utils.softmax(data.x, None, ptr)
    )
    scripted = torch.jit.script(torch_scatter.scatter_max)
    assert_close(*(f(data.x, data.y, 0, None, 4) for f in (scripted, torch_scatter.scatter_max)))
