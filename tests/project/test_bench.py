"""The benchmark compares results before it times them, and reports what it measured."""

import contextlib
import dataclasses
import json
import re
import time

import pytest
import torch

import torchsparsefix
from bench.__main__ import main
from bench.cases import footprint
from bench.cases import operators as cases
from bench.harness import answers, matrices, rows, run, tables, timing
from bench.harness.results import (
    BYTES,
    COPY,
    FORCED,
    MULTIPLY_ADDS,
    OURS,
    STOCK,
    Results,
    Timing,
    Usage,
)
from bench.rivals.peers import Mkl, Peers
from torchsparsefix._primitives import backends

from .benchmarking import ONCE, measure, oblong


@pytest.fixture(autouse=True)
def _stock():
    with torchsparsefix.unpatched():
        yield


@pytest.fixture
def route(monkeypatch):
    """Stands in for the switch, and holds the routes that are forced at the moment."""
    forced = []

    @contextlib.contextmanager
    def gpu_route(name):
        forced.append(name)
        try:
            yield
        finally:
            forced.pop()

    monkeypatch.setattr(backends, "gpu_route", gpu_route, raising=False)
    return forced


def test_only_the_forced_contender_runs_with_our_route_forced(route):
    seen = set()

    def call():
        seen.add((torchsparsefix.is_patched(), *route))
        return torch.zeros(1)

    record = measure(cases.with_forced_route(timing.Case(cases.both(call), torch.zeros(1))))
    assert seen == {(True,), (True, "ours"), (False,)}
    assert set(record.seconds) == {OURS, FORCED, STOCK} and record.best_rival is None


def test_a_gpu_run_has_both_routes_and_goes_on_after_a_failure_of_ours(route, monkeypatch):
    """CPU tensors stand in for a GPU's."""
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(matrices.Matrix, "to", lambda matrix, device: matrix)
    variants = rows.ROWS["route-update"].variants
    wrong = timing.Case(cases.both(lambda: torch.ones(1)), torch.zeros(1))
    monkeypatch.setitem(variants, "coo", lambda *_: wrong)
    chosen = re.compile("route-update/(coo|csr)/stencil")
    results = Results({"device": "cuda"})
    run.run(run.Options("cuda", [1], True, chosen, [], Peers(), 0.01), results)
    assert list(results.failures) == ["route-update/coo/stencil"]
    assert [set(record.seconds) for record in results.timings] == [{OURS, FORCED, STOCK}]
    assert "## Our failures" in tables.markdown(results)


def test_the_families_have_tables_with_their_misses_in_bold():
    timings = [
        Timing("few", "mm-coo", "float32", 1, {OURS: 2.0, STOCK: 1.0}),
        Timing("few", "mm-coo", "float64", 1, {OURS: 1.0, STOCK: 0.8}),
        Timing("few", "mm-coo", "bfloat16", 1, {OURS: 1.0}, {STOCK: "raises"}),
        Timing("small-700", "add-coo", "700x700", 1, {OURS: 1.0, STOCK: 2.0}),
        Timing("small-700", "abs-csr", "700x700", 1, {OURS: 8.0, STOCK: 1.0}),
        Timing("coo-add", "", "stencil", 1, {OURS: 4.0, FORCED: 2.0, STOCK: 4.0}),
    ]
    text = tables.markdown(Results({"device": "cpu"}, timings=timings))
    assert "MiB | 2 | **0.63x** | 0.7 |  | 0.50x (float32, mm coo) |" in text
    assert "| 2 | **0.50x** | 0.9 | **50% above 0.3** | **0.12x** (700x700, abs csr) |" in text
    assert "| COO + COO | stencil | 4 s | **4 s** | 2 s | 1.00x | 2.00x |" in text


@pytest.mark.parametrize(
    ("vendor", "cells"), [("AMD", "**5.00x** | 6.5"), ("Intel", "5.00x | 4.5")]
)
def test_a_job_is_held_to_its_baseline_and_its_vendors_target(vendor, cells):
    seconds = {OURS: 1.0, STOCK: 9.0, cases.INT32: 5.0, Mkl.name: 2.0}
    record = Timing("job-step", "", "stencil", 1, seconds, bound=BYTES, distance=3.0)
    text = tables.markdown(Results({"device": "cpu", "vendor": vendor}, timings=[record]))
    assert f"| {cells} | 2.00x (MKL, optimised: 1) | 5.00x (stencil) | 3.00x (bytes) |" in text


def test_the_cases_below_their_bound_are_listed():
    timings = [
        Timing(row, "", "stencil", 1, {OURS: 1.0, STOCK: 0.8})
        for row in ("csr-vector", "job-vector")
    ]
    text = tables.markdown(Results({"device": "cpu"}, timings=timings))
    assert "| `job-vector/stencil` | 0.80x | 0.9 |" in text and "`csr-vector/" not in text


def test_growth_is_set_beside_that_of_a_gather_and_a_copy():
    chosen = footprint.with_yardsticks(["coalesce"])
    assert chosen == ["coalesce", "gather-entries", "copy-entries"]
    growth = {
        name: [Usage(1, 1.0, 1, 1, 1), Usage(10, seconds, 10, 10, 10)]
        for name, seconds in zip(chosen, (30.0, 28.0, 12.0), strict=True)
    }
    text = tables.markdown(Results({"device": "cpu"}, growth=growth))
    assert "| coalesce | 30.0x | 28.0x | 12.0x | 20.0x | 1.50x |" in text


def test_only_our_contender_runs_patched():
    seen = []
    case = cases.csr_product(oblong(), Peers())
    for contender in case.contenders:

        def call(name=contender.name, call=contender.call):
            seen.append((name == OURS, torchsparsefix.is_patched()))
            return call()

        contender.call = call
    measure(case)
    assert set(seen) == {(True, True), (False, False)}


def spoil(contender):
    def call(call=contender.call):
        out = call()
        out[3, 5] = out[3, 5] * 1.001 + 1e-6
        return out

    return dataclasses.replace(contender, call=call)


def test_one_wrong_element_of_ours_stops_the_run():
    case = cases.csr_product(oblong(), Peers())
    case.contenders[0] = spoil(case.contenders[0])
    with pytest.raises(timing.WrongResult, match="csr-dense/sample: .* in place of"):
        measure(case)


def test_a_rival_that_is_wrong_raises_or_is_skipped_is_shown_and_not_timed():
    case = cases.csr_product(oblong(), Peers())
    ours, stock = case.contenders[:2]
    case.contenders = [
        ours,
        spoil(stock),
        timing.Contender("broken", lambda: 1 / 0),
        timing.Contender("huge", pytest.fail, skip="too large"),
    ]
    record = measure(case)
    assert set(record.seconds) == {OURS, COPY}
    text = tables.markdown(Results({"device": "cpu"}, timings=[record]))
    for shown in ("stock | wrong: ", "broken | raises ZeroDivision", "huge | skipped: too large"):
        assert shown in text


def test_stock_is_skipped_where_its_gradient_would_be_a_huge_dense_matrix():
    corners = torch.tensor([0, 29_999])
    record = measure(
        cases.gradients(matrices.Matrix.of(corners, corners, (30_000, 30_000)), Peers(), "coo")
    )
    assert record.excluded[STOCK] == "skipped: its dense gradient takes 3.4 GiB"


@pytest.mark.parametrize(
    ("keys", "values", "is_right"),
    [
        ([5, 1, 5, 3], [1.5, 1.0, 0.5, 0.0], True),
        ([1, 4], [1.0, 2.0], False),
        ([1], [1.0], False),
        ([1, 5], [1.0, float("nan")], False),
    ],
)
def test_sparse_results_compare_by_what_they_stand_for(keys, values, is_right):
    expected = answers.entries(torch.tensor([1, 5]), torch.tensor([1.0, 2.0]))
    actual = answers.entries(torch.tensor(keys), torch.tensor(values))
    assert (answers.difference(actual, expected) is None) == is_right


def test_terms_that_cancel_are_held_to_the_largest_element():
    expected = torch.tensor([100.0, 0.0])
    assert answers.difference(expected + 0.001, expected) is not None
    assert answers.difference(expected + 0.001, expected, cancels=True) is None
    assert answers.difference(expected + 0.1, expected, cancels=True) is not None


@pytest.fixture
def wait(monkeypatch):
    """Moves a clock that otherwise stands still."""
    now = [0.0]

    def wait(seconds):
        now[0] += seconds
        return torch.zeros(1)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return wait


def test_the_time_of_a_call_leaves_out_the_patching(wait, monkeypatch):
    ours = timing.Contender(OURS, lambda: wait(2), context=timing.patched)
    case = timing.Case([ours, timing.Contender(STOCK, lambda: wait(6))], torch.zeros(1))
    with monkeypatch.context() as slow:
        slow.setattr(torchsparsefix, "patch", lambda: wait(100))
        assert measure(case).seconds == {OURS: 2, STOCK: 6}


@pytest.mark.parametrize(("work", "bound", "floor"), [(10, BYTES, 2), (40, MULTIPLY_ADDS, 4)])
def test_the_floor_is_the_longer_of_a_copy_and_the_arithmetic(
    wait, monkeypatch, work, bound, floor
):
    monkeypatch.setattr(timing, "_copy", lambda *_: timing.Contender(COPY, lambda: wait(2)))
    monkeypatch.setattr(timing, "_dense_rate", lambda *_: 10)
    ours, zero = timing.Contender(OURS, lambda: wait(8)), torch.zeros(1)
    record = measure(timing.Case([ours], zero, [zero], multiply_adds=work))
    assert (record.bound, record.floor, record.distance) == (bound, floor, 8 / floor)


@pytest.mark.parametrize(("attempts", "seconds", "unsteady"), [(1, 50, [STOCK]), (3, 2, [])])
def test_a_disturbed_case_is_timed_again_or_marked(wait, attempts, seconds, unsteady):
    check, disturbed, steady = [2], [2, 50, 50], [2, 3, 2]
    times = iter(check + disturbed + steady)
    contenders = [
        timing.Contender(OURS, lambda: wait(1)),
        timing.Contender(STOCK, lambda: wait(next(times))),
    ]
    effort = ONCE._replace(rounds=3, attempts=attempts)
    record = measure(timing.Case(contenders, torch.zeros(1)), effort=effort)
    assert (record.seconds[STOCK], record.unsteady) == (seconds, unsteady)


def test_a_slow_contender_has_fewer_turns(wait):
    calls = []
    contenders = [
        timing.Contender(name, lambda seconds=seconds: calls.append(seconds) or wait(seconds))
        for name, seconds in ((OURS, 1), (STOCK, 6))
    ]
    measure(timing.Case(contenders, torch.zeros(1)), effort=ONCE._replace(rounds=3, ceiling=5))
    assert calls == [1, 6, 1, 6, 1, 1]


@pytest.fixture
def saved(tmp_path):
    """Two slices of a run with made-up times: 8x and 0.5x stock, 2x and 0.125x the best rival."""
    setup = {"device": "cpu", "CPU": "Some processor", "backend": "portable", "torch": "any"}
    paths = []
    for matrix, ours in (("stencil", 1.0), ("pruned", 16.0)):
        seconds = {OURS: ours, STOCK: 8.0, "SciPy": 2.0, COPY: 0.01}
        paths.append(str(path := tmp_path / f"{matrix}.json"))
        timings = [Timing(row, "", matrix, 2, seconds) for row in ("coo-dense", "whole-pagerank")]
        Results(setup, timings=timings).save(path)
    return paths


def test_the_table_has_geometric_means_and_the_worst_case_with_misses_in_bold(saved, capsys):
    main(["--load", *saved])
    line = "| COO @ dense | **2.00x** | 10 | **0.50x** | 1.6 | **0.50x** (pruned) |"
    assert line in capsys.readouterr().out


def test_the_chart_is_drawn_from_saved_figures(saved, tmp_path):
    pytest.importorskip("matplotlib")
    main(["--load", *saved, "--chart", str(tmp_path / "chart.svg")])
    drawing = (tmp_path / "chart.svg").read_text()
    for text in ("<svg", "PageRank iterations", "against SciPy", "0.50x", "Some processor"):
        assert text in drawing


def test_runs_with_different_set_ups_are_not_merged(saved, tmp_path):
    other = Results.load(tmp_path / "pruned.json")
    other.setup["backend"] = "avx2"
    other.save(tmp_path / "pruned.json")
    with pytest.raises(SystemExit, match="differ in backend: portable and avx2"):
        main(["--load", *saved])


def test_the_command_runs_the_filtered_cases_and_its_json_gives_the_same_table(tmp_path, capsys):
    path = tmp_path / "figures.json"
    chosen = "^csr-add/(?!tiny)|^dense-add|^gcn"
    main(["--quick", "--scale", "0.1", "--no-peers", "-k", chosen, "--json", str(path)])
    printed = capsys.readouterr()
    assert [(t["row"], t["matrix"]) for t in json.loads(path.read_text())["timings"]] == [
        *(("csr-add", name) for name in ("power-law", "uniform", "stencil", "pruned")),
        ("dense-add", "tiny"),
        ("gcn", "generated"),
    ]
    assert "6/6" in printed.err and "| CSR + CSR | stencil |" in printed.out
    assert "| stencil | 1,225 | 1,225 | 5,985 |" in printed.out
    main(["--load", str(path)])
    assert capsys.readouterr().out == printed.out


def test_a_folder_adds_its_matrices(tmp_path, capsys):
    pytest.importorskip("scipy")
    header = "%%MatrixMarket matrix coordinate pattern general"
    (tmp_path / "mine.mtx").write_text(f"{header}\n3 5 4\n3 1\n1 2\n3 1\n1 5\n")
    main([str(tmp_path), "--quick", "--no-peers", "-k", "coo-dense/mine"])
    assert "| mine | 3 | 5 | 3 |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-k", "nothing"], "no case on cpu matches 'nothing'"),
        (["absent.mtx"], "absent.mtx is neither a file nor a folder"),
        (["--load", "absent.json"], "cannot load absent.json"),
    ],
)
def test_a_mistake_in_the_command_is_named(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["--quick", "--no-peers", *arguments])


@pytest.mark.sweep
@pytest.mark.skipif(not footprint.can_measure("cpu"), reason="needs Linux's peak resident size")
def test_the_peak_sees_the_float_copies_that_stock_makes_and_ours_does_not():
    found = footprint.growth(list(footprint.WORKLOADS), 20_000, "cpu", threads=1)
    assert all([usage.entries for usage in pair] == [20_000, 200_000] for pair in found.values())
    ours, stock = found["boolean"][1], found["boolean-stock"][1]
    assert ours.result == 20_000 * cases.WIDTH
    assert ours.peak < 4 * ours.result < stock.peak
