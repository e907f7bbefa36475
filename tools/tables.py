"""Writes the manual's tables that come from the code: ``python -m tools.tables``."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchsparsefix import ops
from torchsparsefix._dispatch.record import OPERATORS
from torchsparsefix._stock.table import ROWS

_MARK = "<!-- python -m tools.tables writes this table -->\n\n"


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (heading, *rows)]
    return _MARK + lines[0] + "|" + "---|" * len(heading) + "\n" + "".join(lines[1:])


def _percentage(share: int | None) -> str:
    return "" if share is None else f"{share}%"


def support() -> str:
    heading = (
        "Call",
        "Patched",
        "In place",
        "`out=`",
        "In the mode",
        "In `ops`",
        "Refuses, as dense",
        "Stock, COO",
        "Stock, compressed",
    )
    shares = json.loads(Path(__file__).with_name("stock.json").read_text())
    rows = [
        (
            x.title,
            *(
                "yes" if has else ""
                for has in (x.aten, x.in_place, x.out, x.mode, x.name in ops.__all__)
            ),
            x.refuses,
            *(_percentage(shares[x.name].get(kind)) for kind in ("coo", "compressed")),
        )
        for x in OPERATORS.values()
        if x.title
    ]
    return _table(heading, rows)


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
