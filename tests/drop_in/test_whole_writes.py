"""After an interrupt or a failed allocation, a destination holds its old value or its new one."""

import itertools
import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from ..support.samples import BSR, COO, CSC, CSR
from .common import dense, over, run_apart, to_layout
from .programs.world import read

WRITES = {
    "add_": lambda a, b: a.add_(b),
    "mul_": lambda a, b: a.mul_(b),
    "scaling": lambda a, b: a.mul_(3),
    "out": lambda a, b: torch.sub(b, b, alpha=3, out=a),
}
DENSE_WRITES = {
    "add_": lambda out, b: out.add_(b, alpha=2),
    "addmm_": lambda out, b: out.addmm_(b, dense(), beta=3),
    "out": lambda out, b: torch.mm(b, dense(), out=out),
}


def _is_interrupted(moment, write, *operands):
    """Raises KeyboardInterrupt at one of the moments at which Python handles signals."""
    moments = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        write(*operands)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def _elements(tensor):
    return read(tensor).elements.tolist()


def _interrupt_everywhere(write, old, other):
    """In a thread of its own, since an interrupt can leave a thread's grad mode switched."""
    outcomes = [_elements(t) for t in (old, write(old.to_dense().clone(), other.to_dense()))]

    def run():
        for moment in itertools.count():
            destination = old.clone()
            if not _is_interrupted(moment, write, destination, other):
                return moment, _elements(destination)
            assert _elements(destination) in outcomes, f"half written at moment {moment}"

    with ThreadPoolExecutor(1) as pool:
        interrupts, elements = pool.submit(run).result()
    assert interrupts > 0 and elements == outcomes[1]


@over("write", WRITES)
@over("layout", [COO, CSR, CSC, BSR])
def test_an_interrupted_write_to_a_sparse_tensor_is_whole_or_absent(layout, write):
    _interrupt_everywhere(write, to_layout(dense(), layout), to_layout(dense().flip(0), layout))


@over("write", DENSE_WRITES)
@over("layout", [COO, CSR])
def test_an_interrupted_write_to_a_dense_tensor_is_whole_or_absent(layout, write):
    _interrupt_everywhere(write, dense() + 1, to_layout(dense().T, layout))


def _wide_entries(layout, count):
    """A row of entries, each a megabyte of ones."""
    columns, values, shape = torch.arange(count), torch.ones(count, 1 << 18), (1, 40, 1 << 18)
    if layout is CSR:
        return torch.sparse_csr_tensor(torch.tensor([0, count]), columns, values, shape)
    indices = torch.stack([torch.zeros_like(columns), columns])
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True)


def _runs_out(headroom, write, *operands):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_AS, (in_use + headroom, limits[1]))
    try:
        write(*operands)
    except (RuntimeError, MemoryError) as error:
        assert re.search("alloc|memory", repr(error), re.IGNORECASE), error
        return True
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    return False


def write_with_little_memory():
    """The result takes 40 MiB. There is room for none of it, then for one copy, then for two."""
    torch.set_num_threads(1)
    for layout, name in itertools.product((COO, CSR), ("add_", "out")):
        other, failures = _wide_entries(layout, 40), 0
        for mebibytes in (20, 60, 100):
            destination = _wide_entries(layout, 2)
            failed = _runs_out(mebibytes << 20, WRITES[name], destination, other)
            new = [2] * 2 + [1] * 38 if name == "add_" else [-2] * 40
            want = [1] * 2 + [0] * 38 if failed else new
            got = destination.to_dense()[0]
            assert got.amin(1).tolist() == got.amax(1).tolist() == want, (layout, name, mebibytes)
            failures += failed
        assert failures, "the limit had no effect"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_a_write_that_runs_out_of_memory_is_whole_or_absent():
    run_apart(write_with_little_memory)
