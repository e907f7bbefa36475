"""The command line."""

import argparse
import json
import sys
from collections.abc import Sequence

import torch

from .. import _runner
from . import isolation, report
from .case import Group
from .cases import GROUPS


def _device(name: str) -> str:
    try:
        kind = torch.device(name).type
    except RuntimeError:
        kind = None
    if kind not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:N, not {name!r}")
    if fault := isolation.device_fault(name):
        raise argparse.ArgumentTypeError(f"torch {torch.__version__} cannot use {name}: {fault}")
    return name


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m torchsparsefix")
    purpose = "run known sparse faults on this PyTorch, stock beside patched"
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser(
        "check",
        help=purpose,
        description=f"{purpose[0].upper()}{purpose[1:]}.",
        epilog="The exit status is 0 if every patched case is right, 1 if one is not, "
        "and 2 if the check could not run.",
    )
    check.add_argument(
        "--device", type=_device, default="cpu", help="cpu (default), cuda or cuda:N"
    )
    check.add_argument("--json", action="store_true", help="print JSON, with each failure's detail")
    commands.add_parser(
        "run",
        help="run a program with the import, the torch_sparse stand-ins and fused graph layers",
        usage="%(prog)s (script.py | -m module) [arguments]",
        description="Run a program as `python` does, worker processes included, with "
        "`import torchsparsefix`, `compat.install()` and `geometric.accelerate()` done for it.",
    ).add_argument("program", help="a script, or -m and a module, with its arguments")
    return parser


def main(
    argv: Sequence[str] | None = None, groups: Sequence[Group] = GROUPS, seconds: float = 20
) -> int:
    """Run a command and return its exit status. A check longer than `seconds` counts as a hang."""
    argv, parser = sys.argv[1:] if argv is None else argv, _parser()
    if len(argv) > 1 and argv[0] == "run" and argv[1] not in ("-h", "--help"):
        if _runner.ignores_hook():
            parser.error("run does not work under Python's -E, -I or -S")
        _runner.run(argv[1:])
    options = parser.parse_args(argv)
    cases = [case for group in groups for case in group.cases]
    try:
        stock, patched = (
            isolation.run(cases, options.device, side, seconds) for side in (False, True)
        )
    except isolation.WorkerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    results = report.build(options.device, groups, stock, patched)
    print(json.dumps(results, indent=2) if options.json else report.as_text(results))
    return 0 if results["passed"] else 1
