"""Maps a function over items in forked children, so that a crash or a hang is one more outcome."""

import faulthandler
import multiprocessing
import os
import resource
import signal
from typing import NamedTuple

import torchsparsefix

_HANG_SECONDS = 60


class Death(NamedTuple):
    cause: str


def _work(pipe, function, items, patched):
    faulthandler.disable()
    for stream in (1, 2):  # MKL and the C library print their complaints
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    (torchsparsefix.patch if patched else torchsparsefix.unpatch)()
    for item in items:
        try:
            outcome = function(item)
        except Exception as error:
            outcome = Death(f"raises {error!r}")
        pipe.send(outcome)


def _one_child(function, items, patched, seconds):
    """The outcomes of as many items as one process gets through: at least one."""
    context = multiprocessing.get_context("fork")
    pipe, far_end = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(far_end, function, items, patched), daemon=True)
    child.start()
    far_end.close()
    try:
        for _ in items:
            if not pipe.poll(seconds):
                yield Death("hangs")
                return
            yield pipe.recv()
    except EOFError:
        child.join()
        code = child.exitcode
        yield Death(f"crashes with {signal.Signals(-code).name if code < 0 else code}")
    finally:
        child.kill()
        child.join()
        pipe.close()


def isolated(function, items, *, patched=True, seconds=_HANG_SECONDS):
    """For each item, what `function` returns, or a `Death`. A dead child is replaced."""
    outcomes = []
    while len(outcomes) < len(items):
        outcomes += list(_one_child(function, items[len(outcomes) :], patched, seconds))
    return outcomes
