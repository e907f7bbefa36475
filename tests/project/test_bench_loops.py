"""The benchmark's graph networks and embedding tables agree with their answers."""

import pytest
import torch

import torchsparsefix
from bench.cases import graphs
from bench.harness import matrices, rows, tables, timing
from bench.harness.results import OURS, STOCK, Results, Timing
from bench.rivals.peers import Peers

pytestmark = pytest.mark.filterwarnings("ignore")
ONCE = timing.Effort(rounds=1, turn=0, budget=0, attempts=1)


def assert_ours_and_stock_are_timed(build):
    with torchsparsefix.unpatched():
        timing.measure(build(), record := Timing("", "", "", threads=1), ONCE, "cpu")
    assert {OURS, STOCK} <= record.seconds.keys(), record.excluded
    assert all(reason.startswith("raises") for reason in record.excluded.values()), record.excluded


@pytest.mark.sweep
@pytest.mark.skipif(not graphs.IS_AVAILABLE, reason="needs PyTorch Geometric")
@pytest.mark.parametrize("layer", graphs.LAYERS)
def test_a_graph_network_agrees_with_stock(layer):
    graph = matrices.power_law(1000, 20)
    assert_ours_and_stock_are_timed(lambda: graphs.training_step(graph, Peers(), layer))


@pytest.mark.sweep
@pytest.mark.parametrize("row", rows.TABLES, ids=lambda row: row.key)
def test_a_step_on_a_table_agrees_with_the_answer(row):
    for build in row.variants.values():
        assert_ours_and_stock_are_timed(lambda build=build: build("cpu", Peers(), 3000))


def test_molecules_have_bonds_only_within_each():
    batch = matrices.molecules(4, 25)
    assert torch.equal(batch.rows // 25, batch.columns // 25) and 4 * 50 <= batch.entries <= 4 * 52


def test_each_rival_has_a_column_with_its_misses_in_bold():
    seconds = {OURS: 1, STOCK: 5}
    timings = [
        Timing("table-optim", "a", "skewed", 2, seconds | {"FBGEMM": 1.5}),
        Timing("table-optim", "b", "skewed", 2, seconds),
    ]
    text = tables.markdown(Results({"device": "cpu"}, timings=timings), details=False)
    assert "| 5.00x | 4 | 5.00x (skewed, a) | **1.50x** (1 of 2) |" in text
