"""Forking is as safe after our parallel kernels as it is after stock's serial ones."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.backends.openmp.is_available(),
    reason="concerns OpenMP on Linux",
)

# Only `ours` and `dense` are large enough for a parallel region.
PRELUDE = """
import os, signal, threading, traceback
import numpy, torch

torch.set_num_threads(2)
COUNT = 200_000
PAIRS = torch.from_numpy(numpy.stack(divmod(numpy.arange(COUNT)[::-1], 400), 1))
ONES = torch.from_numpy(numpy.ones((COUNT, 1)))

def ours(indices=torch.from_numpy(PAIRS.numpy().T.copy())):
    import torchsparsefix
    out = torch.ops.sparsefix._spmm(None, indices, [500, 400], ONES[:, 0], ONES[:400], False)
    assert (out.numpy() == 400).all()

def dense():
    assert (ONES + ONES).sum() == 2 * COUNT

def tasks():
    return set(os.listdir("/proc/self/task"))

def starts_a_pool(work):
    before = tasks()
    work()
    return bool(tasks() - before)

def in_child(*steps):
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        try:
            for step in steps:
                step()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status == 0, "the child hung" if status == -signal.SIGALRM else status

def in_thread(work):
    done = []
    thread = threading.Thread(target=lambda: done.append(work()))
    thread.start()
    thread.join()
    return done[0]
"""

PROGRAMS = {
    "children and grandchildren run our kernels and dense code": """
        import torchsparsefix
        assert starts_a_pool(ours)
        in_child(ours, dense)
        ours()
        in_child(dense, ours, lambda: in_child(ours, dense), ours)
        in_thread(lambda: (ours(), in_child(ours, dense)))
    """,
    "parent and child keep their thread counts and use them": """
        def check():
            assert torch.get_num_threads() == 3
            assert starts_a_pool(ours)

        torch.set_num_threads(3)
        ours()
        in_child(check)
        check()
    """,
    "a child that inherits a dead pool before the import neither enters nor waits for it": """
        def other_threads_have_pools():
            assert in_thread(lambda: starts_a_pool(ours))

        dense()
        in_child(ours, lambda: ours(PAIRS.t()), lambda: in_child(ours), other_threads_have_pools)
    """,
}


def run(program, before=""):
    result = subprocess.run(
        [sys.executable, "-c", before + PRELUDE + textwrap.dedent(program)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OMP_NUM_THREADS": "2", "MKL_DYNAMIC": "FALSE"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.sampled(1)
@pytest.mark.parametrize("claim", PROGRAMS)
def test_after_a_fork(claim):
    run(PROGRAMS[claim])


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_child_runs_our_kernels_alone_if_the_pool_cannot_be_released(tmp_path):
    """The first `omp_pause_resource_all` in sight belongs to another runtime, and does nothing."""
    source, library = tmp_path / "other.c", tmp_path / "other.so"
    source.write_text("int omp_pause_resource_all(int kind) { return 0; }")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    run(
        """
        import torchsparsefix
        assert starts_a_pool(ours)
        in_child(ours, lambda: in_child(ours))
    """,
        before=f"import ctypes; ctypes.CDLL({str(library)!r}, ctypes.RTLD_GLOBAL)",
    )
