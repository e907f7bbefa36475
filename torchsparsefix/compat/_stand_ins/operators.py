"""``torch.ops.torch_sparse``, which PyTorch Geometric calls for `EdgeIndex` and for its loaders."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from ..._primitives import calls
from ..._primitives.indexing import compress, expand
from ..._primitives.pattern import Pattern
from ..._torch.library import Library
from .._entries import checked_rows, index_vector, left_out, require_within
from .._neighbours import Graph, node_ids, relabel, sample_rows

F = TypeVar("F", bound=Callable[..., Any])
ByType = dict[str, Tensor]

_KERNELS: dict[str, Callable[..., Any]] = {}

_ROWS = "Tensor rowptr, Tensor col"
_BY_TYPE = "Dict(str, Tensor)"
_GRAPHS = (
    f"str[] node_types, (str, str, str)[] edge_types, {_BY_TYPE} colptr, {_BY_TYPE} row, "
    f"{_BY_TYPE} input_node, Dict(str, int[]) num_neighbors"
)
_HOPS = "int num_hops, bool replace, bool directed"
_SAMPLES = f"({', '.join([_BY_TYPE] * 4)})"
_FOUR = "(Tensor, Tensor, Tensor, Tensor)"


def _operator(schema: str) -> Callable[[F], F]:
    def add(function: F) -> F:
        _KERNELS[schema] = function
        return function

    return add


@_operator("ind2ptr(Tensor ind, int M) -> Tensor")
def _ind2ptr(ind: Tensor, count: int) -> Tensor:
    ind = index_vector("ind", ind)
    require_within("ind", ind, 0, count)
    if (ind.diff() < 0).any():
        raise RuntimeError("argument 'ind' must be sorted")
    return compress(ind.long(), count)


@_operator("ptr2ind(Tensor ptr, int E) -> Tensor")
def _ptr2ind(ptr: Tensor, count: int) -> Tensor:
    ptr = index_vector("ptr", ptr)
    checked_rows(ptr, ptr.new_zeros(count), (len(ptr) - 1, 1))
    return expand(ptr, count)


def _operands(
    rowptr: Tensor, col: Tensor, value: Tensor | None, mat: Tensor
) -> tuple[Pattern, Tensor, Tensor]:
    """Check a product, and lay the batches of `mat` side by side in one matrix."""
    rowptr, col = index_vector("rowptr", rowptr), index_vector("col", col)
    if mat.dim() < 2 or (value is not None and value.shape != col.shape):
        raise RuntimeError(
            "a product needs one value for each entry, and a factor that is a matrix"
        )
    p = checked_rows(rowptr.to(col.dtype), col, (len(rowptr) - 1, mat.shape[-2]))
    value = mat.new_ones(len(col)) if value is None else value.to(mat.dtype)
    return p, value, mat.movedim(-2, 0).flatten(1)


def _batched(out: Tensor, mat: Tensor) -> Tensor:
    return out.view(len(out), *mat.shape[:-2], mat.shape[-1]).movedim(0, -2).contiguous()


@_operator(
    f"spmm_sum(Tensor? row, {_ROWS}, Tensor? value, Tensor? colptr, Tensor? csr2csc, Tensor mat)"
    " -> Tensor"
)
def _spmm_sum(row: Any, rowptr: Tensor, col: Tensor, value: Tensor | None, *rest: Any) -> Tensor:
    mat = rest[-1]  # the arrays before it only speed up torch_sparse's backward pass
    return _batched(calls.spmm(*_operands(rowptr, col, value, mat)), mat)


@_operator(
    f"spmm_mean(Tensor? row, {_ROWS}, Tensor? value, Tensor? rowcount, Tensor? colptr, "
    "Tensor? csr2csc, Tensor mat) -> Tensor"
)
def _spmm_mean(row: Any, rowptr: Tensor, *rest: Any) -> Tensor:
    total = _spmm_sum(row, rowptr, *rest)
    rounding = None if total.is_floating_point() or total.is_complex() else "trunc"
    counts = rowptr.diff().clamp(min=1)[:, None]
    return total.div(counts, rounding_mode=rounding).to(total.dtype)


def extreme_product(
    rowptr: Tensor, col: Tensor, value: Tensor | None, mat: Tensor, *, minimum: bool
) -> tuple[Tensor, Tensor]:
    """Return each row's extreme terms, and their entries, or the number of entries if none."""
    p, value, dense = _operands(rowptr, col, value, mat)
    best = calls.spmm_extreme(p, value, dense, minimum=minimum)
    entry = calls.spmm_extreme(p, value.detach(), dense.detach(), minimum=minimum, positions=True)
    return _batched(best, mat), _batched(entry.where(entry >= 0, len(col)), mat)


for _name in ("min", "max"):
    _operator(f"spmm_{_name}({_ROWS}, Tensor? value, Tensor mat) -> (Tensor, Tensor)")(
        functools.partial(extreme_product, minimum=_name == "min")
    )


@_operator(f"random_walk({_ROWS}, Tensor start, int walk_length) -> Tensor")
def _random_walk(rowptr: Tensor, col: Tensor, start: Tensor, length: int) -> Tensor:
    return Graph(rowptr, col).walk(start, length)


@_operator(f"sample_adj({_ROWS}, Tensor idx, int num_neighbors, bool replace) -> {_FOUR}")
def _sample_adj(
    rowptr: Tensor, col: Tensor, idx: Tensor, count: int, replace: bool
) -> tuple[Tensor, ...]:
    row, *rest = sample_rows(Graph(rowptr, col), idx, count, replace)
    return compress(row, len(idx)), *rest


@_operator(
    "saint_subgraph(Tensor idx, Tensor rowptr, Tensor row, Tensor col) -> (Tensor, Tensor, Tensor)"
)
def _saint_subgraph(idx: Tensor, rowptr: Tensor, row: Tensor, col: Tensor) -> tuple[Tensor, ...]:
    nodes = node_ids("idx", idx)
    return Graph(rowptr, col).between(nodes, nodes)


@_operator("relabel(Tensor col, Tensor idx) -> (Tensor, Tensor)")
def _relabel(col: Tensor, idx: Tensor) -> tuple[Tensor, Tensor]:
    nodes, places = relabel(node_ids("idx", idx), node_ids("col", col))
    return places, nodes


@_operator(
    f"relabel_one_hop({_ROWS}, Tensor? value, Tensor idx, bool bipartite)"
    " -> (Tensor, Tensor, Tensor?, Tensor)"
)
def _relabel_one_hop(
    rowptr: Tensor, col: Tensor, value: Tensor | None, idx: Tensor, bipartite: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    graph, idx = Graph(rowptr, col), node_ids("idx", idx)
    row, edges = graph.choose(idx, -1, False)
    nodes, places = relabel(idx, graph.ends(edges))
    offsets = compress(row, len(idx if bipartite else nodes))
    return offsets, places, None if value is None else value[edges], nodes


@_operator(f"hetero_neighbor_sample({_GRAPHS}, {_HOPS}) -> {_SAMPLES}")
def _hetero_neighbor_sample(
    node_types: Sequence[str],
    edge_types: Sequence[tuple[str, str, str]],
    colptr: ByType,
    row: ByType,
    seeds: ByType,
    counts: dict[str, list[int]],
    hops: int,
    replace: bool,
    directed: bool,
) -> tuple[ByType, ByType, ByType, ByType]:
    """Sample incoming edges hop by hop. Return the nodes, and each edge's source, target and id.

    If not `directed`, the edges are all those between the sampled nodes.
    """
    ends = {"__".join(kind): (kind[0], kind[2]) for kind in edge_types}
    graphs = {name: Graph(colptr[name], row[name]) for name in colptr}
    none = torch.empty(
        0, dtype=torch.long, device=next(iter(seeds.values()), torch.empty(0)).device
    )
    nodes = dict.fromkeys(node_types, none) | {x: node_ids("input_node", seeds[x]) for x in seeds}
    found = {name: [(none, none, none)] for name in graphs}
    visited = dict.fromkeys(nodes, 0)
    for hop in range(hops):
        fresh = {kind: ids[visited[kind] :] for kind, ids in nodes.items()}
        for name in sorted(counts):
            source, target = ends[name]
            if len(fresh[target]):
                owner, edges = graphs[name].choose(fresh[target], counts[name][hop], replace)
                nodes[source], places = relabel(nodes[source], graphs[name].ends(edges))
                found[name].append((places, owner + visited[target], edges))
        visited = {kind: visited[kind] + len(ids) for kind, ids in fresh.items()}
    sources, targets, edge_ids = {}, {}, {}
    for name, graph in graphs.items():
        if directed:
            sources[name], targets[name], edge_ids[name] = map(
                torch.cat, zip(*found[name], strict=True)
            )
        else:
            source, target = ends[name]
            targets[name], sources[name], edge_ids[name] = graph.between(
                nodes[target], nodes[source]
            )
    return {kind: ids.clone() for kind, ids in nodes.items()}, sources, targets, edge_ids


@_operator(
    "neighbor_sample(Tensor colptr, Tensor row, Tensor input_node, int[] num_neighbors, "
    f"bool replace, bool directed) -> {_FOUR}"
)
def _neighbor_sample(
    colptr: Tensor, row: Tensor, seeds: Tensor, counts: list[int], replace: bool, directed: bool
) -> tuple[Tensor, ...]:
    """Sample a graph that has one type of nodes and one of edges."""
    edge = "node__to__node"
    graph = ["node"], [("node", "to", "node")], {edge: colptr}, {edge: row}
    nodes, *rest = _hetero_neighbor_sample(
        *graph, {"node": seeds}, {edge: counts}, len(counts), replace, directed
    )
    return nodes["node"], *(x[edge] for x in rest)


def _metis(*args: Any) -> NoReturn:
    """Raise. PyTorch Geometric swallows a RuntimeError to try pyg-lib, so let it if that helps."""
    left_out("METIS partitioning", NotImplementedError if "pyg_lib" in sys.modules else ImportError)


def _refusal(feature: str) -> Callable[..., NoReturn]:
    return lambda *args: left_out(feature)


_WEIGHTS = f"{_ROWS}, Tensor? value, Tensor? node_weight, int num_parts, bool recursive"
_KERNELS |= {
    f"partition({_ROWS}, Tensor? value, int num_parts, bool recursive) -> Tensor": _metis,
    f"partition2({_WEIGHTS}) -> Tensor": _metis,
    f"mt_partition({_WEIGHTS}, int num_workers) -> Tensor": _metis,
    f"hgt_sample({_BY_TYPE} colptr, {_BY_TYPE} row, {_BY_TYPE} input_node, "
    f"Dict(str, int[]) num_samples, int num_hops) -> {_SAMPLES}": _refusal("HGT sampling"),
    f"ego_k_hop_sample_adj({_ROWS}, Tensor idx, int depth, int num_neighbors, bool replace)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)": _refusal("Ego sampling"),
    f"hetero_temporal_neighbor_sample({_GRAPHS}, {_BY_TYPE} node_time, {_HOPS}) -> {_SAMPLES}": (
        _refusal("Temporal sampling")
    ),
}


@functools.cache
def register() -> Library:
    """Define the operators. The cache keeps the library alive, and with it their definitions."""
    library = Library("torch_sparse", "FRAGMENT")
    for schema, kernel in _KERNELS.items():
        library.define(schema)
        library.register(schema.partition("(")[0], "CompositeImplicitAutograd", kernel)
    return library
