"""A user's layer, whose message is any function."""

import pytest

from .common import EDGES, NODES, WIDTH, edges, leaf

geometric = pytest.importorskip("torch_geometric")


class Layer(geometric.nn.MessagePassing):
    """Its message is ``function(x_i, x_j, w)``, with a weight for each edge."""

    def __init__(self, function=lambda i, j, w: j * w, aggr="sum", **options):
        super().__init__(aggr, **options)
        self.function = function

    def forward(self, x, edge_index, w):
        return self.propagate(edge_index, x=x, w=w)

    def message(self, x_i, x_j, w):
        return self.function(x_i, x_j, w)


def program(layer, x=None):
    x, w = leaf(NODES, WIDTH) if x is None else x, leaf(EDGES, 1)
    return lambda: layer(x, edges(), w.to(x.dtype)), [x, w]
