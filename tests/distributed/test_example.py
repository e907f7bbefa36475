"""examples/distributed_spmm.py, under torchrun."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from .ranks import LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed_spmm.py"


def _losses(processes):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", EXAMPLE, "--nodes=301"]
    done = subprocess.run(
        command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return [float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step")]


@pytest.mark.usefixtures("_groups")
@pytest.mark.sweep
def test_two_processes_learn_what_one_learns():
    alone, together = _losses(1), _losses(2)
    assert len(together) == 4 and together[-1] < together[0] / 10
    assert together == pytest.approx(alone, rel=1e-3)
