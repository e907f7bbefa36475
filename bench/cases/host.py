"""The host time of the calls that a GPU leaves to stock. They run on the tiny matrix.

Without a GPU, CPU tensors take its routes. Both sides then run stock's CPU kernels, so the
difference is our Python.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from torchsparsefix._primitives import backends

from ..harness.matrices import Matrix
from ..harness.timing import Case, patched
from ..rivals.peers import Peers
from . import operators, steps


@contextlib.contextmanager
def _along_gpu_routes() -> Iterator[None]:
    with patched(), backends.emulated_gpu(None):
        yield


def _on_stocks_route(build: Callable[..., Case], a: Matrix, peers: Peers) -> Case:
    case = steps.against_stock(build)(a, peers)
    if a.values.is_cpu:
        case.contenders[0] = replace(case.contenders[0], context=_along_gpu_routes)
    return case


_CALLS: dict[str, Callable[..., Case]] = {
    **{
        f"{form}-product": partial(steps.product, form=form, dtype=torch.float32)
        for form in ("csr", "coo", "vector")
    },
    **{f"{x}-scaling": partial(steps.scaling, layout=x) for x in ("coo", "csr")},
    "coo-to-dense": partial(operators.to_dense, layout="coo"),
    "coo-to-csr": partial(steps.conversion, layout="coo"),
    "table-update": steps.table_update,
}
CALLS = {name: partial(_on_stocks_route, build) for name, build in _CALLS.items()}
