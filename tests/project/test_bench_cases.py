"""In every case of the benchmark, our call and its rivals give the right answer."""

import importlib.metadata

import pytest

import torchsparsefix
from bench.cases import few, jobs, prepared, small, whole
from bench.cases import operators as cases
from bench.harness import matrices, rows, timing
from bench.harness.results import (
    COPY,
    OURS,
    STOCK,
    Timing,
)
from bench.rivals.peers import Mkl, Peers

from .benchmarking import ONCE, measure, oblong


@pytest.fixture(autouse=True)
def _stock():
    with torchsparsefix.unpatched():
        yield


@pytest.fixture(scope="module")
def peers():
    return Peers.installed()


def assert_nobody_is_wrong(case, device):
    record = measure(case, device)
    # Which routes stock has depends on its build, but none of them should be wrong.
    for name, reason in record.excluded.items():
        assert name.startswith((STOCK, jobs.KEPT)) and reason.startswith("raises"), (name, reason)
    assert {*record.seconds, *record.excluded} == {COPY, *(c.name for c in case.contenders)}
    assert record.bytes > 0 and record.distance > 0
    return record


@pytest.mark.sampled(12)
@pytest.mark.parametrize(
    "row", rows.OPERATIONS + rows.CLIFFS + rows.JOBS + rows.ON_GRAPHS, ids=lambda row: row.key
)
def test_ours_stock_and_the_peers_agree_with_the_answer(row, peers, device):
    if device != "cpu" and device not in row.targets:
        pytest.skip("not measured on this device")
    for build in row.variants.values():
        case = build(oblong().to(device), peers if device == "cpu" else Peers())
        assert_nobody_is_wrong(case, device)


@pytest.mark.parametrize("row", [*rows.LAYERS, rows.TRANSFORMER], ids=lambda row: row.key)
def test_pruned_weights_agree_with_the_dense_ones(row, peers, device):
    sizes = {"layers": 1, "width": 24} if row is rows.TRANSFORMER else {"shape": (64, 48)}
    for build in row.variants.values():
        record = assert_nobody_is_wrong(
            build(device, peers if device == "cpu" else Peers(), **sizes), device
        )
        assert record.fastest(row.baseline.names)


def test_the_transformer_runs_on_a_tenth_of_its_weights():
    model = (
        whole.transformer_inference("cpu", Peers(), 1, layers=1, width=96).contenders[0].call.func
    )
    layers = [x for x in model.modules() if isinstance(x, torchsparsefix.nn.SparseLinear)]
    assert len(layers) == 6
    assert sum(len(x.values) for x in layers) == pytest.approx(0.1 * 12 * 96**2, rel=0.05)


def test_mkl_meets_prepared_matrices_only_and_has_its_set_up_beside_ours(peers):
    if not any(isinstance(peer, Mkl) for peer in peers.members):
        pytest.skip("needs the mkl package")
    for build in (jobs.product_step, jobs.vector_product, cases.csr_product):
        names = [contender.name for contender in build(oblong(), peers).contenders]
        assert (Mkl.name in names) == (build is not cases.csr_product)
    model = whole.transformer_inference("cpu", peers, 32, layers=1, width=24)
    assert Mkl.name in measure(model).seconds
    for build in rows.SET_UP.variants.values():
        assert measure(build(oblong(), peers)).seconds.keys() == {OURS, Mkl.name}


def test_a_peer_that_is_not_installed_is_left_out(monkeypatch, capsys):
    monkeypatch.setattr(Mkl, "load", lambda self: importlib.metadata.files("no-such-package"))
    assert not any(isinstance(peer, Mkl) for peer in Peers.installed().members)
    assert f"Running without {Mkl.name}" in capsys.readouterr().err


@pytest.mark.parametrize("row", rows.SOLVES, ids=lambda row: row.key)
def test_a_solve_agrees_with_the_answer(row):
    assert measure(row.variants[""](7)).seconds.keys() == {OURS, "SciPy"}


def test_a_pruned_layer_agrees_with_the_dense_one(device):
    record = measure(prepared.pruned_layer(device, 0.9, 3, (20, 30)), device)
    assert record.seconds.keys() == {OURS, COPY, STOCK}


def assert_stock_is_right_or_raises(record):
    assert OURS in record.seconds
    assert STOCK in record.seconds or record.excluded[STOCK].startswith("raises"), record.excluded


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "row",
    [*rows.ROUTES, *rows.PREPARED, *rows.SMALL_STEPS.values(), rows.HOST],
    ids=lambda row: row.key,
)
def test_the_calls_of_a_training_step_agree_with_the_answer(row, device):
    for variant, build in row.variants.items():
        record = measure(build(oblong().to(device), Peers()), device)
        if variant != "bfloat16":  # stock may round after every term
            assert_stock_is_right_or_raises(record)


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(x, marks=[] if x == "float32" else [pytest.mark.sweep]) for x in few.DTYPES],
)
def test_few_entries_agree_with_the_answer(dtype):
    operands = few.Operands.of(dtype, size=1 << 18)
    for variant, build in rows.FEW.variants.items():
        if few.exists(variant, dtype):
            assert_stock_is_right_or_raises(measure(build(operands)))


def test_the_small_calls_are_those_of_the_grid_that_stock_serves():
    calls = small.calls(("abs", "gelu", "mv"))
    served = {
        f"{x}-{storage}" for x in ("abs-sparse", "mv-sparse-vector") for storage in small.STORAGES
    }
    assert calls.keys() == served | {"abs_-sparse-coo", "abs_-sparse-csr"}
    given = small.operands(matrices.scattered(50, 50, 70))
    timed = [(small.case(x, given), Timing("small-40", name, "", 1)) for name, x in calls.items()]
    timing.measure_together(timed, ONCE, "cpu")
    assert all(record.seconds.keys() == {OURS, STOCK} for _, record in timed)
    timed[0][0].contenders[0].call = lambda: given["csr"][1]
    with pytest.raises(timing.WrongResult, match="small-40/abs-sparse"):
        timing.measure_together(timed[:1], ONCE, "cpu")


def test_the_attention_that_is_written_by_hand_runs(device):
    record = measure(jobs.attention(oblong().to(device), Peers()), device)
    assert sum(name.startswith(jobs.KEPT) for name in record.seconds) == 2
