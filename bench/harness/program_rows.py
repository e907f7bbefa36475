"""The rows for other people's programs: graph networks, embedding tables and solves."""

from collections.abc import Callable
from functools import partial

from ..cases import embeddings, graphs, scatter, solves
from ..rivals.peers import SciPy
from .targets import Baseline, Target, make_row
from .timing import Case


def _layers(*names: str, compiles: bool = True) -> dict[str, Callable[..., Case]]:
    return {name: partial(graphs.training_step, layer=name, compiles=compiles) for name in names}


# Each with the name of the graph that it runs on. GAT has a target of its own too.
GEOMETRIC = [
    (graph, make_row(f"geometric-{key}", title, layers, least, cpu=Target(target)))
    for graph, key, title, layers, least, target in (
        ("fb15k237", "dense", "Eight networks on fb15k237", _layers(*graphs.LAYERS), 0.9, 7),
        ("fb15k237", "attention", "GAT alone", _layers("GAT", compiles=False), 0.9, 5),
        ("pubmed", "sparse", "Eight networks on pubmed", _layers(*graphs.LAYERS), 0.9, 1.8),
        (
            "molecules",
            "small",
            "Eight networks on 64 molecules of 25 atoms",
            _layers(*graphs.LAYERS, compiles=False),
            0.85,
            0.95,
        ),
    )
]
SCATTER = [
    make_row(
        f"scatter-{x}",
        f"`scatter` with {x}, against `scatter_reduce`",
        partial(scatter.step, reduce=x),
        cpu=Target(target),
    )
    for x, target in (("sum", 5), ("mean", 5), ("max", 4))
]


def _table_steps(is_fused: bool) -> dict[str, Callable[..., Case]]:
    build = partial(embeddings.table_step, is_fused=is_fused)
    return {
        f"{batch}-{name}": partial(build, batch=batch, optimizer=name)
        for batch in embeddings.BATCHES
        for name in embeddings.OPTIMIZERS
    }


TABLES = [
    make_row(
        "table-import", "torch.optim with the import", _table_steps(False), 0.85, cpu=Target(1.8)
    ),
    make_row("table-optim", "`torchsparsefix.optim`", _table_steps(True), cpu=Target(4, 2)),
]

SOLVES = [
    make_row(
        key,
        f"A Poisson solve of {solves.SIDE**2:,} unknowns{suffix}",
        partial(solves.poisson, with_gradients=bool(suffix)),
        baseline=Baseline("SciPy's `spsolve`", SciPy.name),
        cpu=Target(round(1 / most, 2)),
    )
    for key, suffix, most in (("solve", "", 1.1), ("solve-gradients", " and both gradients", 1.3))
]
