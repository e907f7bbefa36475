"""Every convolution layer of PyTorch Geometric gives the same results accelerated and not."""

import inspect
from functools import partial

import pytest
import torch
from torch.nn import Linear

from .common import EDGES, NODES, WIDTH, assert_unchanged, edges, forms_messages, leaf

pytestmark = pytest.mark.filterwarnings("ignore")
geometric = pytest.importorskip("torch_geometric")
conv = geometric.nn.conv

KIND = "node", "to", "node"
# What the constructors' required parameters get, by name.
PARAMETERS = {
    "in_channels": WIDTH,
    "out_channels": WIDTH,
    "channels": WIDTH,
    "hidden_channels": 4,
    "K": 3,
    "alpha": 0.2,
    "num_layers": 2,
    "filter_size": 2,
    "first_aggr": True,
    "kernel_size": 2,
    "metadata": (["node"], [KIND]),
    "aggregators": ["mean", "min", "max", "std"],
    "scalers": ["identity", "amplification"],
    "deg": torch.tensor([1, 3, 5]),
    **dict.fromkeys(["dim", "edge_dim", "edge_type_emb_dim", "edge_attr_emb_dim"], 3),
    **dict.fromkeys(["num_relations", "num_node_types", "num_edge_types"], 2),
}
# Further arguments, by layer. A layer may come several times, with a suffix.
OPTIONS = {
    "AntiSymmetricConv": lambda: {"num_iters": 2},
    "DirGNNConv": lambda: {"conv": conv.GCNConv(WIDTH, WIDTH)},
    "EdgeConv": lambda: {"nn": Linear(2 * WIDTH, WIDTH)},
    "EGConv": lambda: {"aggregators": ["symnorm", "mean", "max", "std"], "num_heads": 2},
    "GATConv": lambda: {"heads": 2, "dropout": 0.3},
    "GATConv-edges": lambda: {"heads": 2, "edge_dim": 3, "concat": False},
    "GATv2Conv": lambda: {"heads": 2},
    "GeneralConv-attention": lambda: {"heads": 2, "attention": True},
    "GINConv": lambda: {"nn": Linear(WIDTH, WIDTH), "train_eps": True},
    "GINEConv": lambda: {"nn": Linear(WIDTH, WIDTH), "edge_dim": 3},
    "GPSConv": lambda: {"conv": conv.SAGEConv(WIDTH, WIDTH)},
    "GraphConv-min": lambda: {"aggr": "min"},
    "GraphConv-reversed": lambda: {"flow": "target_to_source"},
    "GCNConv-decomposed": lambda: {"decomposed_layers": 2},
    "HANConv": lambda: {"heads": 2},
    "HeteroConv": lambda: {"convs": {KIND: conv.SAGEConv(WIDTH, WIDTH)}},
    "HGTConv": lambda: {"heads": 2},
    "NNConv": lambda: {"nn": Linear(3, WIDTH * WIDTH)},
    "PointGNNConv": lambda: {
        "mlp_h": Linear(WIDTH, 3),
        "mlp_f": Linear(WIDTH + 3, WIDTH),
        "mlp_g": Linear(WIDTH, WIDTH),
    },
    "SAGEConv-max": lambda: {"aggr": "max"},
    "SAGEConv-several": lambda: {"aggr": ["sum", "mean", "min", "max"]},
    **{
        f"SAGEConv-{name}": partial(dict, aggr=name)
        for name in ("mul", "median", "std", "softmax", "powermean", "variance_preserving")
    },
    "SuperGATConv": lambda: {"heads": 2},
    "TransformerConv": lambda: {"heads": 2, "beta": True},
    "TransformerConv-edges": lambda: {"heads": 2, "edge_dim": 3},
}
WITH_EDGE_FEATURES = "GINEConv GMMConv NNConv PDNConv HEATConv GATConv-edges TransformerConv-edges"
# These need cuGraph, dgNN, pyg-lib or torch_cluster.
UNAVAILABLE = "CuGraph", "FusedGAT", "Spline", "GravNet", "DynamicEdge", "XConv"
# WLConv hashes colours, and has neither messages nor gradients.
LAYERS = sorted({*conv.__all__, *OPTIONS} - {"MessagePassing", "WLConv"})
LAYERS = [name for name in LAYERS if not name.startswith(UNAVAILABLE)]
IN_CI = "GCNConv SAGEConv-max GATConv TransformerConv EdgeConv"
FUSED = (
    f"{IN_CI.removesuffix('EdgeConv')} SAGEConv SAGEConv-several GINConv ChebConv GraphConv-min "
    "AGNNConv APPNP SGConv TAGConv LGConv GCN2Conv GatedGraphConv FAConv HeteroConv"
)


def among(names):
    marks = ((), pytest.mark.sweep)
    return [pytest.param(name, marks=marks[name not in IN_CI.split()]) for name in names]


def program(name, adjacency=lambda index: index):
    """The layer's call, and the tensors whose gradients count."""
    kind = getattr(conv, name.partition("-")[0])
    listed = inspect.signature(kind).parameters.items()
    required = {k: PARAMETERS[k] for k, p in listed if p.default is p.empty and k in PARAMETERS}
    dtype = torch.float32 if name == "PANConv" else torch.float64  # whose matrices are float32
    layer = kind(**required | OPTIONS.get(name, dict)()).to(dtype)
    x, index = leaf(NODES, WIDTH, dtype=dtype), edges()
    if name == "MeshCNNConv":  # each node has four neighbours
        index = torch.stack([torch.arange(NODES).repeat_interleave(4), index[0, : 4 * NODES]])
    floats = {"x": leaf(NODES, 2, WIDTH) if name == "DNAConv" else x, "x_0": leaf(NODES, WIDTH)}
    floats |= {"pos": leaf(NODES, 3), "normal": leaf(NODES, 3)}
    if (graph := adjacency(index)) is index and name != "FAConv":  # which weights its edges itself
        floats["edge_weight"] = torch.rand(EDGES, dtype=x.dtype, requires_grad=True)
    if name in WITH_EDGE_FEATURES.split():
        floats["edge_attr"] = leaf(EDGES, 3)
    given = floats | {
        **dict.fromkeys(["edge_index", "hyperedge_index", "pos_edge_index"], graph),
        "neg_edge_index": index.flip(0),
        "edge_type": torch.arange(EDGES) % 2,
        "node_type": torch.arange(NODES) % 2,
        "x_dict": {"node": x},
        "edge_index_dict": {KIND: graph},
    }
    if name == "HeteroConv":
        call = partial(layer, given["x_dict"], given["edge_index_dict"])
    else:
        names = inspect.signature(layer.forward).parameters
        call = partial(layer, **{key: given[key] for key in names if key in given})
    return call, [*floats.values(), *(p for p in layer.parameters() if p.requires_grad)]


@pytest.mark.parametrize("name", among(LAYERS))
def test_outputs_and_gradients_are_unchanged(name):
    if name == "PANConv" and not geometric.typing.WITH_TORCH_SPARSE:
        pytest.skip("needs torch_sparse, as under `python -m torchsparsefix run -m pytest`")
    assert_unchanged(*program(name))


@pytest.mark.parametrize("name", among(FUSED.split()))
def test_no_tensor_of_edges_by_features_is_formed(name):
    assert not forms_messages(*program(name))


def test_messages_that_are_no_product_of_rows_are_formed():
    assert forms_messages(*program("EdgeConv"))


def as_matrix(layout, index):
    values = torch.ones(EDGES, dtype=torch.float64)
    matrix = torch.sparse_coo_tensor(index.flip(0), values, (NODES, NODES)).coalesce()
    return matrix.to_sparse(layout=layout)


ADJACENCIES = {
    "strided": lambda index: index.T.contiguous().T,
    "EdgeIndex": lambda index: geometric.EdgeIndex(index, sparse_size=(NODES, NODES)),
    "sorted EdgeIndex": lambda index: ADJACENCIES["EdgeIndex"](index).sort_by("col")[0],
    "COO": partial(as_matrix, torch.sparse_coo),
    "CSR": partial(as_matrix, torch.sparse_csr),
}
if geometric.typing.WITH_TORCH_SPARSE:
    ADJACENCIES["SparseTensor"] = lambda index: geometric.typing.SparseTensor.from_edge_index(
        index.flip(0), sparse_sizes=(NODES, NODES)
    )


@pytest.mark.parametrize("form", ADJACENCIES)
@pytest.mark.parametrize(
    "name", ["TransformerConv", pytest.param("GATConv", marks=pytest.mark.sweep)]
)
def test_every_form_of_adjacency_is_fused(name, form):
    call, inputs = program(name, ADJACENCIES[form])
    assert_unchanged(call, inputs)
    assert not forms_messages(call, inputs)
