"""What is measured, and the speed-up that each row aims for."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..cases import few, host, jobs, prepared, steps, whole
from ..cases import operators as cases
from ..rivals.peers import SciPy
from .program_rows import GEOMETRIC, SCATTER, SOLVES, TABLES
from .results import ANY, STOCK
from .targets import Baseline, Row, Target, make_row
from .timing import Case

MOST_OVERHEAD_SECONDS = 20e-6
MOST_HOST_SECONDS = 12e-6
MOST_IMPORT_SECONDS = 0.3
MOST_LEARNABLE_BYTES = 2.5e9
FEW_TARGET = 0.7


def _widths(build: Callable[..., Case]) -> dict[str, Callable[..., Case]]:
    return {f"width-{width}": partial(build, width=width) for width in (16, 64, 256)}


def _elementwise(operation: str, layout: str) -> Callable[..., Case]:
    return partial(cases.elementwise, operation=operation, layout=layout)


def _layouts(build: Callable[..., Case], suffix: str = "") -> dict[str, Callable[..., Case]]:
    return {layout + suffix: partial(build, layout=layout) for layout in ("coo", "csr")}


def _dtypes(form: str) -> dict[str, Callable[..., Case]]:
    names = "float32", "float64", "bfloat16"
    return {name: partial(steps.product, form=form, dtype=getattr(torch, name)) for name in names}


def _tokens(build: Callable[..., Case]) -> dict[str, Callable[..., Case]]:
    return {f"tokens-{tokens}": partial(build, tokens=tokens) for tokens in jobs.TOKENS}


def _changed(change: Callable[[Tensor], Tensor]) -> Callable[..., Case]:
    return partial(cases.unusual_product, change=change)


def _backward(x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(torch.addmm(x, x, x).sum(), x)[0]


OPERATIONS = [
    make_row(
        "csr-dense",
        "CSR @ dense",
        _widths(cases.csr_product),
        cpu=Target(2.0, 1.7),
        AMD=Target(2.8, 2.0),
        cuda=Target(1.0),
    ),
    make_row(
        "deterministic",
        "CSR @ dense, deterministic",
        _widths(cases.deterministic_product),
        cuda=Target(),
    ),
    make_row("csr-vector", "CSR @ vector", cases.vector_product, least=0.5, cpu=Target(0.9, 0.9)),
    make_row("coo-dense", "COO @ dense", cases.coo_product, cpu=Target(10, 1.6), cuda=Target(2)),
    make_row("transposed", "CSR.t() @ dense", cases.transposed_product, cpu=Target(5, 1.5)),
    make_row("bfloat16", "bfloat16 CSR @ dense", cases.bfloat16_product, cpu=Target(2.5, 2)),
    make_row(
        "boolean", "Boolean CSR @ dense", cases.boolean_product, cpu=Target(6, 4), cuda=Target(3)
    ),
    make_row(
        "csr-gradients",
        "Forward and both gradients, CSR",
        partial(cases.gradients, layout="csr"),
        cpu=Target(4, 3.3),
        AMD=Target(4.5, 3.3),
        cuda=Target(2),
    ),
    make_row(
        "coo-gradients",
        "Forward and both gradients, COO",
        partial(cases.gradients, layout="coo"),
        cpu=Target(20, 3),
        cuda=Target(2),
    ),
    make_row("csr-add", "CSR + CSR", _elementwise("add", "csr"), cpu=Target(5, 1.6)),
    make_row(
        "csr-mul", "CSR * CSR", _elementwise("mul", "csr"), cpu=Target(5, 1.6), cuda=Target(2)
    ),
    make_row("coo-add", "COO + COO", _elementwise("add", "coo"), cpu=Target(6)),
    make_row("coo-mul", "COO * COO", _elementwise("mul", "coo"), cpu=Target(2.5)),
    make_row(
        "coalesce",
        "coalesce, shuffled with duplicates",
        cases.coalesce,
        cpu=Target(5, 1.5),
        cuda=Target(1.2),
    ),
    make_row("embedding", "coalesce, embedding gradient", cases.embedding_gradient, cpu=Target(3)),
    make_row(
        "to-dense",
        "to_dense",
        _layouts(cases.to_dense),
        cpu=Target(1.5, 1.0),
    ),
    make_row("csr-csr", "CSR @ CSR", cases.sparse_product, least=0.5, cpu=Target(1.4, 1.2)),
]
# Every operation runs on a GPU too, with or without a target there.
OPERATIONS = [replace(row, targets={"cuda": Target()} | row.targets) for row in OPERATIONS]

# With the operations, these are the calls whose route on a GPU a measurement decides.
ROUTES = [
    make_row(key, title, build, cuda=Target())
    for key, title, build in (
        ("route-csr", "CSR @ dense, by dtype", _dtypes("csr")),
        ("route-coo", "COO @ dense, by dtype", _dtypes("coo")),
        ("route-vector", "CSR @ vector, by dtype", _dtypes("vector")),
        ("route-transposed", "CSR.t() @ dense, by dtype", _dtypes("transposed")),
        ("route-reversed", "dense @ CSR, by dtype", _dtypes("reversed")),
        (
            "route-step",
            "Forward and backward, constant matrix",
            _layouts(steps.constant_step, "-sparse.mm")
            | _layouts(partial(steps.constant_step, multiply=operator.matmul), "-matmul"),
        ),
        ("route-accumulate", "Sum of two embedding gradients", {"": steps.accumulation}),
        (
            "route-update",
            "dense += sparse",
            _layouts(steps.dense_update) | {"embedding": steps.table_update},
        ),
        ("route-scale", "sparse * 0.5", _layouts(steps.scaling)),
        ("route-convert", "COO to CSR, and back", _layouts(steps.conversion)),
    )
]

_OPTIMIZERS: dict[str, Callable[..., Case]] = {
    name: partial(steps.embedding_step, optimizer=getattr(torch.optim, name))
    for name in ("SGD", "SparseAdam")
}


def _small(key: str, title: str, builds: dict[str, Callable[..., Case]], target: float) -> Row:
    """Only the geometric mean has a target."""
    variants = {name: steps.against_stock(build) for name, build in builds.items()}
    return make_row(key, title, variants, least=0, cpu=Target(target), cuda=Target())


# By the name of the matrix that each runs on.
SMALL_STEPS = {
    "pubmed": _small("step-scale", "`A * 0.5` on pubmed", _layouts(steps.scaling), 0.9),
    "batch-256": _small("step-embedding", "A sparse embedding step, batch 256", _OPTIMIZERS, 1.0),
}

# By side and number of entries. The grid gives the variants, of which 94% should reach `least`.
SMALL = {
    (side, entries): make_row(
        f"small-{side}", f"{side:,} x {side:,}, {entries:,} entries", {}, least, cpu=Target(mean)
    )
    for side, entries, mean, least in (
        (40, 90, 0.6, 0.25),
        (700, 1500, 0.9, 0.3),
        (20_000, 200_000, 2.2, 0.7),
    )
}
SMALL_SHARE = 0.94

FEW = make_row(
    "few",
    f"{few.ENTRIES} entries and a dense operand of {few.DENSE_BYTES >> 20} MiB",
    {
        f"{key}-{layout}": partial(build, layout=layout)
        for key, build in few.SPELLINGS.items()
        for layout in ("coo", "csr")
    },
    least=0,
    cpu=Target(FEW_TARGET),
)

TRAINING = make_row("gcn", "A whole GCN training run, COO", cases.training_run, cpu=Target(2))

PREPARED = [
    make_row(key, title, build, least=least, cpu=target, cuda=Target())
    for key, title, build, least, target in (
        (
            "prepared-step",
            "Prepared, forward and backward, constant matrix",
            prepared.constant_step,
            0.9,
            Target(best=1.0),
        ),
        (
            "prepared-gradients",
            "Prepared, forward and both gradients",
            prepared.learnable_step,
            0.9,
            Target(best=1.0),
        ),
        (
            "prepared-set-up",
            "`prepare` and its transposition",
            _layouts(prepared.set_up),
            0,
            Target(),
        ),
    )
]

PRUNED = make_row(
    "prepared-layer",
    "`SparseLinear` against dense `F.linear`",
    {
        f"zeros-{share}-tokens-{tokens}": partial(prepared.pruned_layer, share=share, tokens=tokens)
        for share in prepared.SHARES
        for tokens in prepared.TOKENS
    },
    least=0,
    cpu=Target(),
    cuda=Target(),
)

_SCIPY = Baseline("SciPy", SciPy.name)

JOBS = [
    make_row(
        "job-step",
        "Prepared product and its dense gradient",
        jobs.product_step,
        baseline=Baseline("stock's best route", f"{STOCK}.*"),
        cpu=Target(4.5),
        AMD=Target(6.5),
        cuda=Target(),
    ),
    make_row(
        "job-vector",
        "Prepared matrix @ vector",
        jobs.vector_product,
        baseline=Baseline("the better of stock with int32 and SciPy", f"{STOCK}.*|{SciPy.name}"),
        cpu=Target(1.2),
        cuda=Target(),
    ),
    make_row(
        "job-transposed-vector",
        "`A.t() @ vector`, plain CSR",
        jobs.transposed_vector_product,
        least=0.5,
        baseline=_SCIPY,
        cpu=Target(1.0),
    ),
    make_row(
        "job-attention",
        f"Attention on a graph, {jobs.HEADS} heads of {jobs.HEAD_WIDTH}, forward and backward",
        jobs.attention,
        baseline=Baseline("scatter code on an edge list", jobs.EDGE_LIST),
        cpu=Target(8),
        AMD=Target(10),
        cuda=Target(),
    ),
    make_row(
        "job-rows", "`A[rows]`, a quarter", jobs.row_selection, baseline=_SCIPY, cpu=Target(1.5)
    ),
    make_row(
        "job-sum",
        "`A.sum(0)` and `A.sum(1)`",
        {f"dim-{dim}": partial(jobs.sums, dim=dim) for dim in (0, 1)},
        baseline=_SCIPY,
        cpu=Target(1.5),
    ),
    make_row(
        "job-softmax",
        "Row softmax of CSR",
        jobs.softmax,
        baseline=Baseline("scatter code", jobs.SCATTER),
        cpu=Target(3),
        cuda=Target(),
    ),
]

LAYERS = [
    make_row(
        f"job-linear-{key}",
        f"`F.linear`, prepared weight, {title}",
        _tokens(partial(jobs.linear, zeros=zeros, block=block)),
        baseline=Baseline("dense `F.linear`", jobs.DENSE),
        cpu=Target(others),
        AMD=Target(amd),
        cuda=Target(),
    )
    for key, title, zeros, block, amd, others in (
        ("90", "90% zeros", 0.9, 1, 4, 2.5),
        ("70", "70% zeros", 0.7, 1, 1.5, 1.0),
        ("blocks", "90% zeros in 16 x 16 blocks", 0.9, 16, 5, 4),
    )
]

SET_UP = make_row(
    "job-set-up",
    "Set-up and a first product",
    {"vector": partial(jobs.set_up, width=1), "width-64": partial(jobs.set_up, width=64)},
)


def _whole(
    key: str, title: str, build: Callable[..., Case] | dict[str, Callable[..., Case]]
) -> Row:
    strongest = Baseline("the strongest alternative", ANY)
    return make_row(key, title, build, baseline=strongest, cpu=Target(), cuda=Target())


TRANSFORMER = _whole(
    "whole-transformer", "Pruned transformer, inference", _tokens(whole.transformer_inference)
)
ON_GRAPHS = [
    _whole("whole-gcn", "GCN training step", whole.gcn_step),
    _whole("whole-attention", "Graph attention training step", whole.attention_step),
    _whole("whole-pagerank", "PageRank iterations", whole.pagerank),
]
WHOLE = [*ON_GRAPHS, TRANSFORMER]


CLIFFS = [
    make_row(
        "cliff-width-1", "CSR @ dense, width 1", partial(cases.unusual_product, width=1), least=0.5
    ),
    make_row("cliff-width-7", "CSR @ dense, width 7", partial(cases.unusual_product, width=7)),
    make_row(
        "cliff-width-100", "CSR @ dense, width 100", partial(cases.unusual_product, width=100)
    ),
    make_row("cliff-float64", "float64 CSR @ dense", _changed(Tensor.double)),
    make_row("cliff-transposed", "CSR @ transposed dense", _changed(lambda x: x.T.contiguous().T)),
    make_row(
        "cliff-expanded", "CSR @ expanded dense", _changed(lambda x: x[:1].clone().expand_as(x))
    ),
    make_row("cliff-bsr", "BSR @ dense, 4 x 4 blocks", cases.block_product),
    make_row("cliff-reversed", "dense @ CSR", cases.reversed_product),
]

HOST = make_row(
    "host", "On a GPU's route to stock", host.CALLS, least=0, cpu=Target(), cuda=Target()
)

DENSE = [
    make_row("dense-add", "dense + dense", partial(cases.dense_operation, apply=lambda x: x + x)),
    make_row("dense-mm", "dense @ dense", partial(cases.dense_operation, apply=lambda x: x @ x)),
    make_row(
        "dense-backward",
        "dense addmm and its gradient",
        partial(cases.dense_operation, apply=_backward),
    ),
]

ROWS = {
    row.key: row for row in (*OPERATIONS, *ROUTES, TRAINING, *CLIFFS, *DENSE, *SMALL.values(), FEW)
} | {
    row.key: row
    for row in (*SMALL_STEPS.values(), HOST, *PREPARED, PRUNED, *JOBS, *LAYERS, SET_UP, *WHOLE)
}
ROWS |= {row.key: row for row in (*(row for _, row in GEOMETRIC), *SCATTER, *TABLES, *SOLVES)}
