"""Every call on a matrix whose dense form would take a terabyte, in a process with little room."""

import copy
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torchsparsefix import sparse_mode

from .calls import CALLS, PLAIN

SHAPE, COUNT, ROOM = (400_000, 600_000), 2_000, 1 << 30


def _backward(result):
    result.backward(result.detach())


def _run_every_call():
    torch.set_num_threads(1)
    coords = torch.stack([torch.randint(size, (COUNT,)) for size in SHAPE])
    coo = torch.sparse_coo_tensor(coords, torch.randn(COUNT), SHAPE).coalesce()
    _backward(coo.clone().requires_grad_() * 2)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + ROOM, used + ROOM))
    for a in (coo, coo.to_sparse_csr(), coo.to_sparse_bsc((2, 2))):
        assert len(a.nonzero()) == len(coo.values())
        copy.deepcopy(a).copy_(a.triu())
        for name, call in CALLS.items():
            print(a.layout, name, flush=True)
            with sparse_mode():
                _backward(call(a.clone().requires_grad_()) * 2)
            if name in PLAIN and name != "diagonal" and a.layout is not torch.sparse_bsc:
                _backward(call(a.clone().requires_grad_()))
        with pytest.raises(RuntimeError, match="inside `with torchsparsefix.sparse_mode"):
            a.clone().requires_grad_().diagonal()


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is set from /proc")
def test_no_call_forms_a_dense_matrix():
    code = f"from {__name__} import _run_every_call; _run_every_call()"
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stdout[-100:] + done.stderr
