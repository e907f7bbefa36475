"""Tries each call on the conformance grid, stock and patched, for the manual.

Run ``python -m tools.stock``, and then ``python -m tools.tables``.
"""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from tests.operators.grid import assert_values, copy_of, grid, is_sparse, leaves
from tests.support.isolation import isolated
from torchsparsefix._dispatch import mode
from torchsparsefix._dispatch.record import OPERATORS, Operator

FINDINGS = Path(__file__).with_name("stock.json")

_MOST_CASES = 100


class Trial(NamedTuple):
    call: Callable[..., Any]
    case: Any


def _trials(operator: Operator) -> list[Trial]:
    """Return a sample of the cases that have a result, each with PyTorch's spelling of it."""
    found = []
    for spelling, case in grid(operator.name, "stock", "cpu", ["plain", "mode"]):
        if any(map(is_sparse, leaves(case.arguments))) and not isinstance(case.want, str):
            found.append(Trial(spelling.call, case))
    return found[:: len(found) // _MOST_CASES + 1]


def _is_right(trial: Trial) -> bool:
    with mock.patch.dict(mode._SPELLINGS, clear=True):  # some spellings enter the mode
        got = trial.call(*trial.case.arguments, **trial.case.options)
    got = got[0] if isinstance(got, tuple) else got
    assert_values(trial.case, torch.tensor(got) if isinstance(got, bool) else got)
    return True


def _verdict(outcomes: Iterable[Any]) -> str:
    """Say in which of the cases a call was right. An error or a crash is not."""
    found = {outcome is True for outcome in outcomes}
    return "" if not found else "some" if len(found) == 2 else "all" if True in found else "none"


def _writes(operator: Operator, trials: list[Trial], write: Callable[..., Any]) -> str:
    """Say in which cases `write` is right, of those in which it takes dense operands.

    If a call has sparse results, only those count.
    """
    cases, outcomes = [trial.case for trial in trials if trial.case.want.dim()], []
    for case in [x for x in cases if x.stored is not None] or cases:
        like = case.want if case.stored is None else case.want.to_sparse()
        with contextlib.suppress(Exception):
            dense = [x.to_dense() if is_sparse(x) else x for x in case.arguments]
            write(operator.mode[0], case, dense, case.want)
            outcomes.append(False)
            assert_values(case, write(operator.mode[0], case, case.arguments, like))
            outcomes[-1] = True
    return _verdict(outcomes)


def _in_place(name: str, case: Any, arguments: list[Any], like: torch.Tensor) -> Any:
    return getattr(torch.Tensor, f"{name}_")(copy_of(arguments[0]), *arguments[1:], **case.options)


def _with_out(name: str, case: Any, arguments: list[Any], like: torch.Tensor) -> Any:
    return getattr(torch, name)(*arguments, **case.options, out=torch.zeros_like(like))


def findings(operator: Operator) -> dict[str, Any]:
    """Say which cases of a call are right outside the mode, patched and on stock."""
    trials = _trials(operator)
    return {
        "plain": _verdict(isolated(_is_right, trials)),
        "stock": _verdict(isolated(_is_right, trials, patched=False)),
        "in place": _writes(operator, trials, _in_place),
        "out": _writes(operator, trials, _with_out),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.testing.assert_close(torch.ones(1), torch.ones(1))  # its imports, once for all children
    _rows = [f' "{x.name}": {json.dumps(findings(x))}' for x in OPERATORS.values() if x.title]
    FINDINGS.write_text("{\n" + ",\n".join(_rows) + "\n}\n")
