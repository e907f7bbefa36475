"""Numbers as text, and a Markdown table with its title."""

from collections.abc import Iterable, Sequence


def threads_in_words(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{(ratio < 99.5) + (ratio < 9.95)}f}x"


def marked(text: str, missed: bool) -> str:
    return f"**{text}**" if missed else text


def against(ratio: float | None, target: float | None) -> str:
    return marked(times(ratio), ratio is not None and target is not None and ratio < target)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, scale = (
        ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    )
    return f"{seconds * scale:.3g} {unit}"


def section(title: str, note: str, header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    body = ["| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines]
    table = "\n".join(["| " + " | ".join(header) + " |", "|---" * len(header) + "|", *body])
    return "\n\n".join(filter(None, [f"## {title}", note, table])) if body else ""
