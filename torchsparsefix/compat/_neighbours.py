"""Random neighbours in a graph that is given as offsets into an array of neighbours.

Draws come from torch's generator. Nothing here reads more of the graph than the sampled nodes'
offsets and the chosen edges, so the cost follows the sample, and only those parts are checked.
"""

import torch
from torch import Tensor

from .._primitives import calls
from .._primitives.indexing import find, ranges
from .._primitives.pattern import Pattern
from ._entries import index_vector, require_within

_LARGEST = torch.iinfo(torch.int64).max
# A node with more than this many times the wanted neighbours is sampled without visiting them all.
_HUB = 4


class Graph:
    """Lists the neighbours of node ``i`` as ``neighbours[offsets[i]:offsets[i + 1]]``."""

    def __init__(self, offsets: Tensor, neighbours: Tensor) -> None:
        self.offsets = index_vector("pointers", offsets)
        self.neighbours = index_vector("indices", neighbours)

    def spans(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first edge and the degree of each node."""
        require_within("nodes", nodes, 0, len(self.offsets) - 1)
        starts, ends = self.offsets[nodes].long(), self.offsets[nodes + 1].long()
        is_wrong = (starts < 0) | (ends < starts) | (ends > len(self.neighbours))
        if is_wrong.any():
            node = int(nodes[is_wrong][0])
            raise RuntimeError(
                f"pointers[{node}:{node + 2}] are {self.offsets[node : node + 2].tolist()}, "
                f"which is no range within {len(self.neighbours)} edges"
            )
        return starts, ends - starts

    def ends(self, edges: Tensor) -> Tensor:
        """Return the neighbour that each edge leads to."""
        found = self.neighbours[edges].long()
        if (found < 0).any():
            edge = int(edges[found < 0][0])
            raise IndexError(f"indices[{edge}] is {int(self.neighbours[edge])}, below 0")
        return found

    def choose(self, nodes: Tensor, count: int, replace: bool) -> tuple[Tensor, Tensor]:
        """Draw `count` edges of each node, or all for -1. Return their nodes' places, and them."""
        starts, degrees = self.spans(nodes)
        if count < 0:
            return ranges(starts, degrees)
        if replace:
            owner = torch.repeat_interleave((degrees > 0) * count)
            return owner, starts[owner] + _below(degrees[owner])
        owner, edges = ranges(starts, degrees.clamp(max=count))
        is_hub = degrees > _HUB * count
        for is_drawn, draw in ((is_hub, _few_of_many), ((degrees > count) & ~is_hub, _some_of_few)):
            if count and is_drawn.any():
                picks = starts[is_drawn, None] + draw(degrees[is_drawn], count)
                edges[is_drawn[owner]] = picks.flatten()
        return owner, edges

    def step(self, nodes: Tensor) -> Tensor:
        """Draw one neighbour for each node. A node that has none stays."""
        owner, edges = self.choose(nodes, 1, True)
        return nodes.index_put((owner,), self.ends(edges))

    def walk(self, start: Tensor, length: int) -> Tensor:
        """Return a random walk of `length` steps from each node, as a row that starts with it."""
        if length < 0:
            raise ValueError(f"a walk cannot have {length} steps")
        steps = [node_ids("start", start)]
        for _ in range(length):
            steps.append(self.step(steps[-1]))
        return torch.stack(steps, 1)

    def between(self, nodes: Tensor, others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Find the edges from `nodes` to `others`. Return both ends' places, and the edges."""
        owner, edges = ranges(*self.spans(nodes))
        ids, order = others.sort(stable=True)
        slot = find(ids, self.ends(edges))
        kept = (slot >= 0).nonzero()[:, 0]
        return owner[kept], order[slot[kept]], edges[kept]


def node_ids(name: str, nodes: Tensor) -> Tensor:
    """Check an argument that lists nodes, and return it as int64."""
    nodes = index_vector(name, nodes).long()
    require_within(name, nodes, 0, _LARGEST)
    return nodes


def _below(bounds: Tensor) -> Tensor:
    """Draw an integer below each bound."""
    return torch.randint(1 << 62, bounds.shape, device=bounds.device) % bounds


def _some_of_few(degrees: Tensor, count: int) -> Tensor:
    """Draw `count` distinct numbers below each degree, as those with the least random keys."""
    places = torch.arange(int(degrees.max()), device=degrees.device)
    keys = torch.rand(len(degrees), len(places), dtype=torch.float32, device=degrees.device)
    keys.masked_fill_(places >= degrees[:, None], 2)
    return keys.topk(count, largest=False, sorted=False).indices


def _few_of_many(degrees: Tensor, count: int) -> Tensor:
    """Draw `count` distinct numbers below each degree, by drawing the repeats again."""
    picks = _below(degrees[:, None].expand(-1, count))
    unsure = torch.arange(len(degrees), device=degrees.device)
    while len(unsure):
        picks[unsure] = in_order = picks[unsure].sort().values
        rows, places = (in_order.diff() == 0).nonzero().unbind(1)
        picks[unsure[rows], places] = _below(degrees[unsure[rows]])
        unsure = unsure[rows.unique_consecutive()]
    return picks


def relabel(known: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
    """Append the new nodes of `found` to `known` as they appear. Return all, and their places."""
    ids = torch.cat([known, found])
    if len(found) == 0:
        return ids, found
    _, order, offsets = calls.sort(Pattern(None, ids[None], (int(ids.max()) + 1,)))
    first = torch.empty_like(ids)
    first[order] = order[offsets[:-1]].repeat_interleave(offsets.diff(), output_size=len(ids))
    is_listed = first == torch.arange(len(ids), device=ids.device)
    is_listed[: len(known)] = True
    return ids[is_listed], (is_listed.cumsum(0) - 1)[first[len(known) :]]


def sample_rows(
    graph: Graph, subset: Tensor, count: int, replace: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sample one hop. Return its sorted rows and columns, the nodes, and the edges."""
    subset = node_ids("subset", subset)
    row, edges = graph.choose(subset, count, replace)
    nodes, col = relabel(subset, graph.ends(edges))
    order = calls.sort(Pattern(None, torch.stack([row, col]), (len(subset), len(nodes))))[1]
    return row, col[order], nodes, edges[order]
