"""The process is as it was: its settings, its threads, its exit handlers and its shared memory."""

import re
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from torchsparsefix import ops

from ..support.samples import COO, CSR
from .common import (
    COMPRESSED,
    SIDE,
    assert_stands_for,
    build,
    dense,
    features,
    indices_of,
    over,
    run_apart,
    run_python,
    sparse,
    to_layout,
)

CALLS = {
    "add": lambda a: a + a,
    "mul": lambda a: a * a,
    "scaling": lambda a: a * 2,
    "in place": lambda a: a.clone().add_(a),
    "conversion": lambda a: a.to_sparse(layout=CSR if a.is_sparse else COO),
    "ops": lambda a: ops.coalesce(ops.spmm(a, a)),
    "backward": lambda a: torch.sparse.mm(a.detach().requires_grad_(), features()).sum().backward(),
}


@over("layout", [COO, CSR])
@over("enabled", [True, False])
def test_calls_in_threads_never_flip_the_invariant_checks(enabled, layout):
    checks, a, seen = torch.sparse.check_sparse_tensor_invariants, sparse(layout), set()

    def work():
        for _ in range(40):
            for call in CALLS.values():
                call(a)
                seen.add(checks.is_enabled())

    with checks(enabled), ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(work) for _ in range(4)]
        while wait(futures, timeout=1e-4).not_done:
            seen.add(checks.is_enabled())
        seen.add(checks.is_enabled())
    assert [future.exception() for future in futures] == [None] * 4 and seen == {enabled}


def test_an_exit_handler_that_is_older_than_torch_can_compute():
    source = """
import atexit

@atexit.register
def farewell():
    for layout in (torch.sparse_coo, torch.sparse_csr):
        a, x = torch.diag(torch.tensor([2.0, 5.0])).to_sparse(layout=layout), torch.ones(2, 1)
        results = ops.spmm(a, x), ops.add(a, a), ops.mul(a, a), ops.coalesce(a), a @ x, a + a
        print(*(int(ops.to_dense(result).sum()) for result in results))

import torch
from torchsparsefix import ops
"""
    assert run_python(source).splitlines() == ["7 14 29 7 7 14"] * 2


def grow_in_shared_memory():
    extra = torch.ones(SIDE, SIDE)
    writes = (lambda a, b: a.add_(b), lambda a, b: torch.add(b, a.clone(), out=a))
    for layout in COMPRESSED:
        for write in writes:
            for shared in ([1], [2], [0, 1, 2]):
                original = sparse(layout)
                arrays = [array.clone() for array in (*indices_of(original), original.values())]
                for position in shared:
                    arrays[position].share_memory_()
                a, want = build(layout, arrays[:2], arrays[2]), dense() + extra
                try:
                    write(a, to_layout(extra, layout))
                except RuntimeError as error:
                    assert re.search("grow|resiz|shared", str(error)), error
                    want = dense()
                assert_stands_for(a, want)


def test_a_matrix_in_shared_memory_grows_or_is_refused_untouched():
    run_apart(grow_in_shared_memory)


@over("layout", COMPRESSED)
def test_an_update_on_the_same_pattern_stays_in_shared_memory(layout):
    original = sparse(layout)
    values = original.values().clone().share_memory_()
    a = build(layout, [array.clone() for array in indices_of(original)], values)
    a.mul_(2).add_(original)
    assert values.equal(original.values() * 3) and a.values().is_shared()
