"""The results of a check, as data and as a table."""

import platform
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from .._primitives import backends
from .._stock.table import ROWS
from .._version import __version__
from .case import Group
from .isolation import Outcome

Report = dict[str, Any]

_SIDES = ("stock", "patched")


def _environment(device: str) -> Report:
    kind, cpu, index = (
        torch.device(device).type,
        backends.current(),
        torch.device(device).index or 0,
    )
    fault = backends.gpu_fault(index) if kind == "cuda" else backends.cuda_absence()
    is_native = cpu != "reference" if kind == "cpu" else fault is None
    faults = {"cpu": backends.cpu_absence(), "cuda": fault}
    has_routes = kind == "cuda" or faults["cpu"]
    route = "stock" if has_routes and backends.may_use_stock() else "ours"
    routes = {row.calls: route for row in ROWS if row.gpu_only}
    return {
        "torchsparsefix": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "device": device,
        "hardware": torch.cuda.get_device_name(device) if kind == "cuda" else platform.machine(),
        "backend": "native" if is_native else "reference",
        "instruction_set": cpu if is_native and kind == "cpu" else None,
        "libraries": {
            x: f"not used, because {why}" if why else "loaded" for x, why in faults.items()
        },
        "routes": routes,
    }


def build(
    device: str, groups: Sequence[Group], stock: Sequence[Outcome], patched: Sequence[Outcome]
) -> Report:
    cases = [(group, case) for group in groups for case in group.cases]
    rows = [
        {
            "name": case.name,
            "kind": group.title,
            "symptom": case.symptom,
            "right_result": case.right,
            "stock": before._asdict(),
            "patched": after._asdict(),
        }
        for (group, case), before, after in zip(cases, stock, patched, strict=True)
    ]
    passed = all(outcome.status == "ok" for outcome in patched)
    return {**_environment(device), "passed": passed, "cases": rows}


def _routes(routes: dict[str, str]) -> list[str]:
    if "stock" not in routes.values():
        return ["Every patched call takes our kernels"]
    return [
        *(f"  {side:5}  {calls}" for calls, side in routes.items()),
        "  ours   Every other call",
    ]


def as_text(report: Report) -> str:
    rows = report["cases"]
    width = max(len(row["symptom"]) for row in rows) + 2
    backend = f"{report['backend']} backend"
    if report["instruction_set"]:
        backend += f", instruction set {report['instruction_set']}"
    lines = [
        "torchsparsefix {torchsparsefix}, torch {torch}, Python {python}".format(**report),
        f"device {report['device']} ({report['hardware']}), {backend}",
        *(f"{name.upper()} library {state}" for name, state in report["libraries"].items()),
        *_routes(report["routes"]),
        "",
        f"{'Known fault':{width}}  stock  patched",
    ]
    kind = None
    for row in rows:
        if row["kind"] != kind:
            kind = row["kind"]
            lines += ["", kind]
        stock, patched = (row[side]["status"] for side in _SIDES)
        lines.append(f"{'  ' + row['symptom']:{width}}  {stock:5}  {patched}")
    lines.append("")
    for side in _SIDES:
        counts = Counter(row[side]["status"] for row in rows)
        lines.append(f"{side}: " + ", ".join(f"{n} {name}" for name, n in counts.most_common()))
    lines += [
        f"FAILED {row['name']}: {row['patched']['detail']}"
        for row in rows
        if row["patched"]["status"] != "ok"
    ]
    return "\n".join(lines)
