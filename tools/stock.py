"""Measures stock PyTorch on the conformance grid, for the manual: ``python -m tools.stock``."""

import faulthandler
import json
import multiprocessing
import os
import signal
import warnings
from pathlib import Path
from typing import Any

import torch

import torchsparsefix
from tests.operators.grid import assert_values, grid
from torchsparsefix._dispatch.record import OPERATORS

SHARES = Path(__file__).with_name("stock.json")

_MOST_CASES = 150


def _cases(name: str) -> list[tuple[str, Any, Any]]:
    """Each with the kind of its first sparse operand, and PyTorch's own function."""
    found = []
    for spelling, case in grid(name, "stock", "cpu", ["plain"] if OPERATORS[name].aten else None):
        call = getattr(
            spelling.call, "__wrapped__", None if spelling.kind != "plain" else spelling.call
        )
        operands = [y for x in case.arguments for y in (x if isinstance(x, list) else [x])]
        layouts = [x.layout for x in operands if isinstance(x, torch.Tensor)]
        layout = next((x for x in layouts if x is not torch.strided), None)
        if call and layout and not isinstance(case.want, str):
            found.append(("coo" if layout is torch.sparse_coo else "compressed", call, case))
    return found[:: len(found) // _MOST_CASES + 1]


def _try_from(start: Any, cases: list[tuple[str, Any, Any]], is_right: Any) -> None:
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    torchsparsefix.unpatch()
    for number in range(start.value, len(cases)):
        start.value = number + 1
        signal.alarm(30)
        _, call, case = cases[number]
        try:
            got = call(*case.arguments, **case.options)
            got = got[0] if isinstance(got, tuple) else got
            assert_values(case, torch.tensor(got) if isinstance(got, bool) else got)
        except Exception:
            continue
        is_right[number] = True


def shares(name: str) -> dict[str, int]:
    """By kind of layout, the percentage of cases with the right value. A crash is a wrong one."""
    cases, processes = _cases(name), multiprocessing.get_context("fork")
    start, is_right = processes.RawValue("i", 0), processes.RawArray("b", len(cases))
    while start.value < len(cases):
        child = processes.Process(target=_try_from, args=(start, cases, is_right))
        child.start()
        child.join()
    outcomes: dict[str, list[int]] = {}
    for (kind, _, _), outcome in zip(cases, is_right, strict=True):
        outcomes.setdefault(kind, []).append(outcome)
    return {kind: 100 * sum(found) // len(found) for kind, found in sorted(outcomes.items())}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.testing.assert_close(torch.ones(1), torch.ones(1))  # its imports, once for all children
    _rows = (f' "{x.name}": {json.dumps(shares(x.name))}' for x in OPERATORS.values() if x.title)
    SHARES.write_text("{\n" + ",\n".join(_rows) + "\n}\n")
