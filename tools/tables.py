"""Writes the manual's tables that come from the code: ``python -m tools.tables``."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchsparsefix._dispatch.record import OPERATORS, Operator
from torchsparsefix._stock.table import ROWS

_MARK = "<!-- python -m tools.tables writes this table -->\n\n"

# By heading: a pattern for an operator's module and title. The first that matches counts.
_FAMILIES = {
    "Products": r"\.products",
    "Solves": "solves",
    "Unary functions": "unary(?!.* of a vector)",
    "Unary functions, of a vector only": "unary.* of a vector",
    "Comparisons and logic": "comparisons",
    "Arithmetic": "elementwise",
    "Reductions": "reductions",
    "Shapes and joining": r"\.(shape|joining)",
    "Indexing": "indexing",
    "Conversion": "",
}
# By the share of cases that `tools.stock` found right.
_NEEDS_THE_MODE = {"all": "", "some": "sometimes", "none": "yes"}
_ON_STOCK = {"all": "right", "some": "partly", "none": "lacks it"}


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (heading, *rows)]
    return _MARK + lines[0] + "|" + "---|" * len(heading) + "\n" + "".join(lines[1:])


def _family(operator: Operator) -> str:
    function = getattr(operator.function, "func", operator.function)  # it may be a partial one
    text = f"{function.__module__ if function else ''} {operator.title}"
    return next(family for family, pattern in _FAMILIES.items() if re.search(pattern, text))


def _name(operator: Operator) -> str:
    """Return a record's title without what the table's other columns say, ready for a list."""
    title = operator.title.removesuffix(", in the mode")
    if _family(operator).endswith("of a vector only"):
        title = title.removesuffix(" of a vector")
    return title.replace("`, `", "` / `").replace("`, ", "` ")


def support() -> str:
    """Return the table of calls. Those of a family that behave alike share a row."""
    findings = json.loads(Path(__file__).with_name("stock.json").read_text())
    tried = [(x, findings[x.name]) for x in OPERATORS.values() if x.title]
    groups: dict[tuple[str, str, str], list[str]] = {}
    for family, plain, stock in itertools.product(_FAMILIES, _NEEDS_THE_MODE, _ON_STOCK):
        for operator, found in tried:
            if (_family(operator), found["plain"], found["stock"]) == (family, plain, stock):
                key = family, _NEEDS_THE_MODE[plain], _ON_STOCK[stock]
                groups.setdefault(key, []).append(_name(operator))
    rows = [(family, ", ".join(names), *rest) for (family, *rest), names in groups.items()]
    untried = [x.title for x, found in tried if not found["plain"]]
    rows.append(("Others", "; ".join(x.replace("The", "the") for x in untried), "", ""))
    for form, verdict, title in (
        ("out", "all", "With `out=`"),
        ("in place", "none", "Not in place"),
    ):
        names = [f"`{x.mode[0]}`" for x, found in tried if found[form] == verdict]
        rows.append((title, ", ".join(names), "", ""))
    return _table(("Kind", "Calls", "Needs the mode", "Unpatched PyTorch"), rows)


def routes() -> str:
    rows = {x.calls.replace("*", "\\*"): x.source for x in ROWS if x.gpu_only}
    return _table(("Calls that keep stock's kernel", "Stock's source"), rows.items())


PAGES = {"docs/calls.md": support, "docs/cuda.md": routes}

if __name__ == "__main__":
    for _page, _make in PAGES.items():
        _path = Path(__file__).parent.parent / _page
        _old = re.search(re.escape(_MARK) + r"(\|.*\n)*", _text := _path.read_text())
        assert _old, f"{_page} has no marked table"
        _path.write_text(_text.replace(_old[0], _make()))
