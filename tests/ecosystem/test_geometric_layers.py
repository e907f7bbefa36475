"""PyTorch Geometric's layers give the same with a torch sparse adjacency as with an edge index."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")
geometric = pytest.importorskip("torch_geometric")

LAYERS = {
    "GCN": lambda: geometric.nn.GCNConv(4, 3),
    "SAGE": lambda: geometric.nn.SAGEConv(4, 3),
    "SAGE with max": lambda: geometric.nn.SAGEConv(4, 3, aggr="max"),
    "GIN": lambda: geometric.nn.GINConv(torch.nn.Linear(4, 3), train_eps=True),
    "GAT": lambda: geometric.nn.GATConv(4, 3, heads=2),
    "Transformer": lambda: geometric.nn.TransformerConv(4, 3, heads=2),
}


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_its_edge_index_result(name, layout):
    dense = (torch.rand(12, 12) < 0.3).float().fill_diagonal_(0)
    layer, x = LAYERS[name](), torch.randn(12, 4, requires_grad=True)
    results = []
    for graph in (dense.T.to_sparse(layout=layout), dense.nonzero().T):
        out = layer(x, graph)
        results.append((out, torch.autograd.grad(out.square().sum(), (x, *layer.parameters()))))
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_batch_with_sparse_features_splits_back_into_graphs(layout):
    features = [torch.randn(size, 4).relu() for size in (3, 5)]
    graphs = [geometric.data.Data(x=x.to_sparse(layout=layout)) for x in features]
    batch = geometric.data.Batch.from_data_list(graphs)
    assert_close([graph.x.to_dense() for graph in batch.to_data_list()], features)
