"""The results as Markdown. A figure that misses its target is in bold."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..cases import embeddings, graphs
from ..cases import operators as cases
from ..rivals.peers import Mkl, SciPy
from . import everyday, footprint_tables, rows
from .cells import against, duration, marked, section, threads_in_words, times
from .results import ANY, COPY, FORCED, OURS, STOCK, Results, Timing, mean, speedups
from .rows import ROWS
from .targets import Row
from .timing import MOST_SPREAD

_ROUTE_MARGIN = 1.1
_GRAPH_ROUTES = graphs.COMPILED, graphs.CSR
_FLOOR = "Time, x the floor"
_FLOOR_NOTE = (
    "The floor is the time of a copy of the inputs' and outputs' bytes, or of the multiply-adds at "
    "the rate of a dense product, whichever is longer."
)


def _case(timing: Timing) -> str:
    return ", ".join(filter(None, (timing.matrix, timing.variant.replace("-", " "))))


def _bandwidth(timings: list[Timing]) -> str:
    """Ours, then a copy's."""
    rates = (
        mean([timing.bytes / timing.seconds[name] / 1e9 for timing in timings if timing.bytes])
        for name in (OURS, COPY)
    )
    return " / ".join(f"{rate:.1f}" for rate in rates if rate)


def _distance(timings: list[Timing]) -> str:
    """From the floor, with what binds in most of the cases."""
    bounds = Counter(timing.bound for timing in timings if timing.distance)
    distance = mean([timing.distance for timing in timings if timing.distance])
    return f"{times(distance)} ({bounds.most_common(1)[0][0]})" if bounds else ""


def _worst(row: Row, timings: list[Timing]) -> str:
    names = row.baseline.names
    compared = [(ratio, _case(t)) for t in timings for ratio in speedups([t], names)]
    if not compared:
        return ""
    ratio, case = min(compared)
    return f"{against(ratio, row.least if names == STOCK else None)} ({case})"


def _summary(results: Results, threads: int, chosen: list[Row]) -> Iterator[list[str]]:
    for row in chosen:
        if timings := results.of(row.key, threads):
            target = row.target(results.setup)
            over_stock = speedups(timings, STOCK)
            partial = f" ({len(over_stock)} of {len(timings)})" * (len(over_stock) < len(timings))
            yield [
                row.title,
                against(mean(over_stock), target.baseline) + partial,
                f"{target.baseline or ''}",
                against(mean(speedups(timings, None)), target.best),
                f"{target.best or ''}",
                _worst(row, timings),
                _bandwidth(timings),
                _distance(timings),
            ]


def _beside(
    results: Results, threads: int, chosen: list[Row], rivals: Sequence[str]
) -> Iterator[list[str]]:
    """The speed-up over stock, and over each rival in the cases that it runs."""
    for row in chosen:
        if timings := results.of(row.key, threads):
            target = row.target(results.setup)
            cells = [against(mean(speedups(timings, STOCK)), target.baseline)]
            cells += [f"{target.baseline}", _worst(row, timings)]
            for ratios in (speedups(timings, name) for name in rivals):
                count = f" ({len(ratios)} of {len(timings)})" * bool(ratios)
                cells.append(against(mean(ratios), target.best) + count)
            yield [row.title, *cells]


def _strongest(timings: list[Timing]) -> str:
    """The speed-up over each case's fastest other contender, and who that was how often."""
    winners = Counter(filter(None, (timing.fastest(ANY) for timing in timings)))
    counts = "; ".join(f"{name}: {count}" for name, count in winners.most_common())
    return f"{times(mean(speedups(timings, ANY)))} ({counts})" if winners else ""


def _jobs(results: Results, threads: int, chosen: list[Row]) -> Iterator[list[str]]:
    for row in chosen:
        if timings := results.of(row.key, threads):
            target = row.target(results.setup).baseline
            yield [
                row.title,
                row.baseline.title,
                against(mean(speedups(timings, row.baseline.names)), target),
                f"{target or ''}",
                _strongest(timings),
                _worst(row, timings),
                _distance(timings),
            ]


def _set_up(results: Results, threads: int) -> Iterator[list[str]]:
    for timing in results.of(rows.SET_UP.key, threads):
        seconds = map(timing.seconds.get, (OURS, Mkl.name))
        yield [_case(timing), *map(duration, seconds), times(timing.speedup(Mkl.name))]


def _too_slow(results: Results, threads: int) -> Iterator[list[str]]:
    for row in ROWS.values():
        for timing in results.of(row.key, threads):
            if (ratio := timing.speedup(STOCK)) is not None and ratio < row.least:
                yield [f"`{timing.name}`", times(ratio), f"{row.least}", _distance([timing])]


def _small(results: Results, threads: int) -> Iterator[list[str]]:
    for row in (*rows.SMALL.values(), *rows.SMALL_STEPS.values(), rows.FEW):
        if ratios := speedups(timings := results.of(row.key, threads), STOCK):
            target = row.target(results.setup).baseline
            share = sum(ratio >= row.least for ratio in ratios) / len(ratios)
            above = marked(f"{share:.0%} above {row.least}", share < rows.SMALL_SHARE)
            cells = against(mean(ratios), target), f"{target or ''}", above * bool(row.least)
            yield [row.title, str(len(ratios)), *cells, _worst(row, timings)]


def _everyday(results: Results, threads: int) -> Iterator[list[str]]:
    for row in (*everyday.CALLS.values(), *everyday.JOBS.values()):
        if ratios := speedups(timings := results.of(row.key, threads), SciPy.name):
            target = row.target(results.setup).baseline
            share = sum(ratio >= row.least for ratio in ratios) / len(ratios)
            above = marked(f"{share:.0%} above {row.least}", share < everyday.SHARE)
            cells = against(mean(ratios), target), f"{target or ''}", above * bool(row.least)
            yield [row.title, str(len(ratios)), *cells, _worst(row, timings)]


def _everyday_calls(results: Results, threads: int) -> Iterator[list[str]]:
    by_layout = [results.of(row.key, threads) for row in everyday.CALLS.values()]
    for variant in dict.fromkeys(x.variant for timings in by_layout for x in timings):
        ratios = [speedups([x for x in y if x.variant == variant], SciPy.name) for y in by_layout]
        cells = (against(f(x), 1) if x else "" for x in ratios for f in (mean, min))
        yield [variant.replace("-", " "), *cells]


def _routes(results: Results, threads: int) -> Iterator[list[str]]:
    for row in ROWS.values():
        for timing in results.of(row.key, threads):
            if FORCED in {*timing.seconds, *timing.excluded}:
                stock, ours, forced = map(timing.seconds.get, (STOCK, OURS, FORCED))
                fastest = min(filter(None, (stock, ours, forced)))
                yield [
                    row.title,
                    _case(timing),
                    duration(stock) or "left out",
                    marked(duration(ours), timing.seconds[OURS] > _ROUTE_MARGIN * fastest),
                    duration(forced) or "left out",
                    times(timing.speedup(STOCK)),
                    times(timing.speedup(STOCK, of=FORCED)),
                ]


def _speed(results: Results, threads: int) -> Iterator[str]:
    yield section(
        f"Whole jobs on {threads_in_words(threads)}",
        "Geometric means over the cases, each against its fastest other contender. "
        "The counts say how often each was the fastest.",
        ("Job", "Speed-up", "Worst case", _FLOOR),
        (line[:1] + line[-3:] for line in _jobs(results, threads, rows.WHOLE)),
    )
    yield section(
        f"Jobs on {threads_in_words(threads)}",
        "Geometric means over the cases, in float32. Bold misses its target. The strongest is "
        f"each case's fastest other contender, with how often each was that. {_FLOOR_NOTE}",
        ("Job", "Against", "Speed-up", "Target", "x the strongest", "Worst case", _FLOOR),
        _jobs(results, threads, [*rows.JOBS, *rows.LAYERS, *rows.SOLVES]),
    )
    yield section(
        f"Set-up and a first product on {threads_in_words(threads)}",
        "From a plain CSR tensor: `prepare`, or MKL's handle, hint and optimisation.",
        ("Case", "Ours", Mkl.name, "Speed-up"),
        _set_up(results, threads),
    )
    header = "Operation", "x stock", "Target", "x best peer or route", "Target"
    worst = "Worst case, x stock", "GB/s, ours / a copy", _FLOOR
    yield section(
        f"Speed on {threads_in_words(threads)}",
        "Geometric means over the cases, float32 and width 64 unless stated; CSR @ dense has "
        "widths 16, 64 and 256. Bold misses its target, or for a single case the bound of 0.9x "
        "stock (0.5x for vector and sparse-sparse products). "
        f"GB/s counts each input and output once. {_FLOOR_NOTE}",
        (*header, *worst),
        _summary(results, threads, [*rows.OPERATIONS, *rows.ROUTES, rows.TRAINING]),
    )
    yield section(
        f"Unusual operands on {threads_in_words(threads)}",
        "",
        (*header[:2], *worst),
        (line[:2] + line[-3:] for line in _summary(results, threads, rows.CLIFFS)),
    )
    yield section(
        f"Prepared matrices on {threads_in_words(threads)}",
        "Geometric means. The other route is our own product with a matrix that is not prepared.",
        (*header, *worst),
        _summary(results, threads, [*rows.PREPARED, rows.PRUNED]),
    )
    yield section(
        f"PyTorch Geometric on {threads_in_words(threads)}",
        "Geometric means for a training step of two layers on `edge_index`, accelerated. The last "
        "columns cover the networks that give the same result by those routes.",
        ("Work", *header[1:3], worst[0], *(f"x {name}" for name in _GRAPH_ROUTES)),
        _beside(results, threads, [row for _, row in rows.GEOMETRIC] + rows.SCATTER, _GRAPH_ROUTES),
    )
    yield section(
        f"Embedding tables on {threads_in_words(threads)}",
        f"Geometric means for a lookup, backward pass and update on {embeddings.ROWS:,} x "
        f"{cases.WIDTH}, with SGD, Adagrad and Adam. FBGEMM lacks Adam.",
        ("Work", *header[1:3], worst[0], f"x {embeddings.FBGEMM}"),
        _beside(results, threads, rows.TABLES, [embeddings.FBGEMM]),
    )
    yield section(
        f"Small calls on {threads_in_words(threads)}",
        "Geometric means. The square matrices run every call of the conformance grid that stock "
        "serves, on uncoalesced COO, coalesced COO and CSR, and "
        f"{rows.SMALL_SHARE:.0%} of those should reach the bound. The few entries run every "
        "spelling of a product, in six dtypes.",
        ("Work", "Calls", "x stock", "Target", "Share", "Worst case, x stock"),
        _small(results, threads),
    )
    yield section(
        f"Everyday calls on {threads_in_words(threads)}",
        "Geometric means. SciPy has one thread, and always CSR with int32 indices; ours are int64. "
        f"{everyday.SHARE:.0%} of the cases should reach the bound.",
        ("Work", "Cases", "x SciPy", "Target", "Share", "Worst case, x SciPy"),
        _everyday(results, threads),
    )
    yield section(
        f"Each everyday call on {threads_in_words(threads)}",
        "Times SciPy's speed: the geometric mean over the matrices, and the worst. Bold loses.",
        ("Call", "CSR", "Worst", "Coalesced COO", "Worst"),
        _everyday_calls(results, threads),
    )
    yield section(
        f"Cases below their bound on {threads_in_words(threads)}",
        "",
        ("Case", "x stock", "Bound", _FLOOR),
        _too_slow(results, threads),
    )
    yield section(
        "Both routes",
        "The default routes, and our kernels forced. Bold marks a default that is slower than the "
        f"other route by a factor of over {_ROUTE_MARGIN}.",
        ("Operation", "Case", "Stock", "Default", "Forced", "Default, x stock", "Forced, x stock"),
        _routes(results, threads),
    )


def _overhead(results: Results, threads: int) -> Iterator[list[str]]:
    for row in ROWS.values():
        for timing in results.of(row.key, threads, tiny=True):
            ours, stock = timing.seconds[OURS], timing.seconds.get(STOCK)
            extra = ""
            if stock is not None:
                most = rows.MOST_HOST_SECONDS if row is rows.HOST else rows.MOST_OVERHEAD_SECONDS
                missed = ours - stock > most
                extra = marked(f"{(ours - stock) * 1e6:+.1f} µs", missed)
            title = ", ".join(filter(None, (row.title, timing.variant.replace("-", " "))))
            yield [title, duration(ours), duration(stock), extra]


def _details(results: Results, threads: int) -> Iterator[list[str]]:
    for row in ROWS.values():
        for timing in results.of(row.key, threads):
            rival = timing.best_rival
            yield [
                row.title,
                _case(timing),
                duration(timing.seconds[OURS]),
                duration(timing.first_call),
                duration(timing.seconds.get(STOCK)) or "left out" * (STOCK in timing.excluded),
                against(timing.speedup(STOCK), row.least),
                f"{duration(timing.seconds[rival])} ({rival})" if rival else "",
                times(timing.speedup(rival)),
                _bandwidth([timing]),
                _distance([timing]),
            ]


def _exclusions(results: Results) -> list[tuple[str, str, str]]:
    found: dict[tuple[str, str], str] = {}
    for timing in results.timings:
        for name, reason in timing.excluded.items():
            if timing.row == rows.FEW.key and reason.startswith("raises"):
                continue  # stock lacks many dtypes
            found.setdefault((f"`{timing.name}`", name), reason)
    return [(case, name, reason) for (case, name), reason in found.items()]


def markdown(results: Results, details: bool = True) -> str:
    counts = results.thread_counts
    sections = [section("Set-up", "", ("Item", "Value"), results.setup.items())]
    sections.append(section("Our failures", "", ("Case", "Why"), results.failures.items()))
    sections += (x for threads in counts for x in _speed(results, threads))
    sections += (
        section(
            f"Tiny inputs on {threads_in_words(threads)}",
            "A 16 x 16 matrix. A patched sparse call should cost at most "
            f"{rows.MOST_OVERHEAD_SECONDS * 1e6:.0f} µs more than stock, one on a GPU's route "
            f"to stock {rows.MOST_HOST_SECONDS * 1e6:.0f} µs more, and a dense one no more.",
            ("Operation", "Patched", "Stock", "Difference"),
            _overhead(results, threads),
        )
        for threads in counts
    )
    sections += [
        *footprint_tables.sections(results),
        section(
            "Matrices",
            " ".join(cases.LIMITS),
            ("Matrix", "Rows", "Columns", "Entries"),
            ([name, *(f"{n:,}" for n in sizes)] for name, sizes in results.matrices.items()),
        ),
        section("Contenders left out", "", ("Case", "Contender", "Why"), _exclusions(results)),
        section(
            "Unsteady timings",
            f"In every attempt, some contender's median was over {MOST_SPREAD} times its fastest "
            "call. The last attempt counts. Run these again if the machine was busy.",
            ("Case", "Threads", "Contenders"),
            (
                [f"`{t.name}`", str(t.threads), "; ".join(t.unsteady)]
                for t in results.timings
                if t.unsteady
            ),
        ),
    ]
    header = "Operation", "Case", "Ours", "First call", "Stock", "x stock", "Best peer or route"
    sections += (
        section(
            f"Every case on {threads_in_words(threads)}",
            "",
            (*header, "x best", "GB/s, ours / a copy", _FLOOR),
            _details(results, threads),
        )
        for threads in counts
        if details
    )
    return "\n\n".join(filter(None, sections))
