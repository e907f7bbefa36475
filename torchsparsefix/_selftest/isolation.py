"""Runs cases in worker processes, so that a crash or a hang is one more outcome.

Workers are forked from a server that has imported torch and has touched no device, since CUDA and
OpenMP do not survive a fork. Starting a device takes seconds, so a worker runs case after case
until it dies, hangs or may be damaged, and the next one goes on from there.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from .._dispatch.overrides import patch, unpatch
from .case import Case

_START_SECONDS = 120


class Outcome(NamedTuple):
    status: str  # "ok", "wrong", "error", "crash", "hang" or "n/a"
    detail: str = ""


class WorkerError(RuntimeError):
    """A worker could not start, so no case is to blame."""


def _attempt(case: Case, device: str) -> Outcome:
    try:
        case.run(device)
    except Exception as error:
        text = " ".join(str(error).split())[:200]
        if isinstance(error, AssertionError):
            return Outcome("wrong", text)
        return Outcome("error", f"{type(error).__name__}: {text}")
    return Outcome("ok")


def device_fault(device: str) -> str | None:
    """Why `device` cannot compute. After a faulty kernel, CUDA fails for the rest of a process."""
    try:
        torch.ones(1, device=device).sum().item()
    except Exception as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def _work(pipe: Connection, cases: Sequence[Case], device: str, patched: bool) -> None:
    """Sends what keeps it from starting, or None. Then each outcome, and whether it goes on."""
    for stream in (1, 2):  # MKL and the C library print their complaints
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # stock's crashes leave no core files
    warnings.simplefilter("ignore")
    (patch if patched else unpatch)()
    pipe.send(device_fault(device))
    for case in cases:
        outcome = _attempt(case, device) if patched or case.has_stock else Outcome("n/a")
        damaged = (case.unsafe and outcome.status != "ok") or device_fault(device) is not None
        pipe.send((outcome, not damaged))
        if damaged:
            return


def _death(code: int | None) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(-(code or 0)).name
    return f"exit status {code}"


def _one_worker(
    cases: Sequence[Case], device: str, patched: bool, seconds: float
) -> Iterator[Outcome]:
    """The outcomes of as many of `cases` as one process gets through: at least one."""
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    if sys.platform != "win32":
        context.set_forkserver_preload([f"{__package__}.cases"])
    pipe, far_end = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(far_end, cases, device, patched), daemon=True)
    worker.start()
    far_end.close()
    done = None
    try:
        if fault := pipe.recv() if pipe.poll(_START_SECONDS) else "it took too long":
            raise WorkerError(f"a worker process could not start: {fault}")
        goes_on, done = True, 0
        while goes_on and done < len(cases):
            hang = Outcome("hang", f"no result in {seconds:g} s"), False
            outcome, goes_on = pipe.recv() if pipe.poll(seconds) else hang
            done += 1
            yield outcome
    except EOFError:
        worker.join()
        if done is None:
            raise WorkerError(f"a worker process died: {_death(worker.exitcode)}") from None
        # An earlier stock case may be to blame, so the next worker tries this one again.
        if done == 0 or patched:
            yield Outcome("crash", _death(worker.exitcode))
    finally:
        worker.kill()
        worker.join()
        pipe.close()


def run(cases: Sequence[Case], device: str, patched: bool, seconds: float) -> list[Outcome]:
    """One outcome for each case, which may take `seconds`."""
    outcomes: list[Outcome] = []
    while len(outcomes) < len(cases):
        outcomes += list(_one_worker(cases[len(outcomes) :], device, patched, seconds))
    return outcomes
