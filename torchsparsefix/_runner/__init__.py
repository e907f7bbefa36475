"""``python -m torchsparsefix run``: Python itself, started with a hook.

The command replaces its process by a fresh interpreter, so arguments, tracebacks, signals and the
exit status are Python's. ``startup/sitecustomize.py`` is the hook. It travels in the environment,
so it reaches every worker, whether `multiprocessing`, `torchrun` or `subprocess` starts it.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn


def ignores_hook() -> bool:
    """Return True if this interpreter's flags would keep the hook from running."""
    return bool(sys.flags.ignore_environment or sys.flags.no_site)


def _interpreter_flags() -> list[str]:
    """Return what came before ``-m torchsparsefix`` on the command line."""
    *flags, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1] or [""]
    if not last.startswith("-") and flags:
        last = flags.pop()
    joined = last.partition("m")[0]  # as the "u" in ``-um``
    return [*flags, joined] if len(joined) > 1 else flags


def run(arguments: Sequence[str]) -> NoReturn:
    """Become ``python *arguments``."""
    folders = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    changes = {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "TORCHSPARSEFIX_RUN": sys.prefix,
    }
    sys.stdout.flush()
    sys.stderr.flush()
    command = [sys.executable, *_interpreter_flags(), *arguments]
    if sys.platform == "win32":  # where `execve` would not wait for the program
        sys.exit(subprocess.call(command, env=os.environ | changes))
    os.execve(sys.executable, command, os.environ | changes)
