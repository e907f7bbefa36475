"""Runs every example as a user would, and checks what it prints."""

import gzip
import runpy
import sys
from pathlib import Path

import pytest
import torch

import torchsparsefix
from examples import gcn

from .printed import numbers

EXAMPLES = Path(gcn.__file__).parent


@pytest.fixture
def run(capsys, monkeypatch):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        try:
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        finally:
            torchsparsefix.patch()
        return capsys.readouterr().out

    return run


def test_learnable_edges_recovers_the_weights(run):
    output = run("learnable_edges.py")
    losses = numbers("loss ", output)
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 1000
    assert numbers("learned weights: ", output)[0] < 0.01


def test_reachability_follows_the_routes_one_way(run):
    lines = run("reachability.py").splitlines()
    assert "within 1 of Lisbon: Lisbon, Madrid" in lines
    assert "within 3 of Lisbon: Lisbon, Madrid, Paris, Berlin, Rome" in lines
    assert "within 3 of Oslo: Berlin, Warsaw, Oslo" in lines
    # Four cities reach five each, Oslo reaches two and Berlin one.
    assert lines[-2:] == ["connected pairs: 23", "on a round trip: Madrid, Paris, Rome"]


def test_sparse_embedding_learns_the_ratings_and_leaves_other_rows_alone(run):
    output = run("sparse_embedding.py")
    losses = numbers("loss ", output)
    assert losses[-1] < losses[0] / 100
    assert numbers("rows that changed: ", output) == [200]


def test_direct_ops_prints_the_right_results(run):
    assert run("direct_ops.py").splitlines() == [
        "add: [[41.0, 50.0, 2.0], [0.0, 63.0, 0.0]]",
        "mul: [[4.0, 0.0, 0.0], [0.0, 18.0, 0.0]]",
        "scaled rows: [[10.0, 0.0, 20.0], [0.0, 300.0, 0.0]]",
        "spmm: [[7.0, -7.0], [6.0, -6.0]]",
        "row maxima: [[6.0, -1.0], [6.0, -6.0]]",
        "sddmm: [2.0, 6.0, 8.0]",
        "coalesce: [[0, 2]] [2, 4]",
        "gradient: torch.sparse_csr [1.0, 3.0, 2.0]",
    ]


def test_gcn_learns_the_generated_graph_as_stock_does_without_scipy(run, monkeypatch):
    for module in ("scipy", "scipy.io", "scipy.sparse"):
        monkeypatch.setitem(sys.modules, module, None)
    output = run("gcn.py", "--epochs", 40)
    patched, stock = numbers("^(?:patched|stock) +", output)
    assert patched > 75 and abs(patched - stock) < 0.5
    assert numbers("differ by at most ", output)[0] < 1e-4
    assert "epoch   40/40" in output


def test_gcn_runs_our_kernels_when_patched_and_only_then():
    data = gcn.generate(nodes=300, words=50)

    def operators():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            gcn.train(data, epochs=1)
        return [event.name for event in profile.events()]

    # Three products each in the forward pass, the backward pass and the evaluation.
    assert sum(name in ("sparsefix::_spmm", "sparsefix::_fast_mm") for name in operators()) == 9
    with torchsparsefix.unpatched():
        assert not [name for name in operators() if name.startswith("sparsefix::")]


NODES = 60


def matrix_market(kind, size, lines):
    return "\n".join([f"%%MatrixMarket matrix {kind}", size, *lines, ""])


def coordinates(rows, columns, *entries, field="real"):
    return matrix_market(f"coordinate {field} general", f"{rows} {columns} {len(entries)}", entries)


@pytest.fixture
def files(tmp_path):
    """Two chains, of the even and of the odd nodes. A node's one feature gives away its class."""
    pytest.importorskip("scipy")
    links = [f"{node + 2} {node}" for node in range(1, NODES - 1)]
    words = [f"{node + 1} {node % 2 + 1} 3" for node in range(NODES)]
    texts = {
        "graph": matrix_market("coordinate pattern symmetric", f"{NODES} {NODES} 58", links),
        "features": coordinates(NODES, 2, *words),
        "labels": "".join(f"{node % 2}\n" for node in range(NODES)),
    }
    paths = {name: tmp_path / f"{name}.{'txt' if name == 'labels' else 'mtx'}" for name in texts}
    for name, text in texts.items():
        paths[name].write_text(text)
    return paths


def options(files):
    return [text for name, path in files.items() for text in (f"--{name}", str(path))]


def test_gcn_trains_on_files(run, files):
    output = run("gcn.py", "--epochs", 30, *options(files))
    assert "60 nodes, 176 entries with self-loops, 2 features, 2 classes; 40 nodes" in output
    assert numbers("^(?:patched|stock) +", output) == [100, 100]


def test_gcn_reads_the_same_data_from_other_forms_of_the_files(files):
    plain = gcn.load(*files.values())
    zipped = files["graph"].with_suffix(".mtx.gz")
    zipped.write_bytes(gzip.compress(files["graph"].read_bytes()))
    columns = [str(int(node % 2 == word)) for word in range(2) for node in range(NODES)]
    files["features"].write_text(matrix_market("array integer general", f"{NODES} 2", columns))
    labels = "".join(f" {node % 2 + 1} \r\n" for node in range(NODES)) + "\r\n"
    files["labels"].write_bytes(labels.encode("utf-8-sig"))
    other = gcn.load(zipped, files["features"], files["labels"])
    torch.testing.assert_close(tuple(other), tuple(plain))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("graph", None, "graph.mtx is not a file"),
        ("graph", "1 2\n2 3\n", "graph.mtx as a Matrix Market file"),
        ("graph", coordinates(60, 60, "61 1 1"), "graph.mtx as a Matrix Market file: Line 3"),
        ("graph", coordinates(60, 2, "1 1 1"), "is 60 x 2, but a graph must be square"),
        ("graph", coordinates(60, 60, "1 2 -1"), "negative edge weights"),
        ("features", coordinates(59, 2, "1 1 1"), "features.mtx has 59 rows, but .* has 60 nodes"),
        ("features", coordinates(60, 2, "1 1 nan"), "complex, NaN or too large"),
        ("features", coordinates(60, 2, "1 1 1 1", field="complex"), "complex, NaN or too large"),
        ("features", coordinates(60, 2), "features.mtx has no entries"),
        ("labels", None, "cannot read .*labels.txt"),
        ("labels", "0\n1\n", "labels.txt has 2 labels, but .* has 60 nodes"),
        ("labels", "0\n1,1\n", "line 2: expected one class number, 0 or more, not '1,1'"),
        ("labels", "0\n1\n2\n" * 20, "no node is left to test on"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_gcn_names_what_is_wrong_with_a_file_in_one_line(files, name, content, message):
    files[name].unlink()
    if content is not None:
        files[name].write_text(content)
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as stop:
        gcn.main(options(files))
    assert "\n" not in str(stop.value)


def test_gcn_wants_all_three_files_or_none(capsys):
    with pytest.raises(SystemExit):
        gcn.main(["--graph", "graph.mtx"])
    assert "--graph, --features and --labels go together" in capsys.readouterr().err


def test_minibatches_learns_from_the_neighbours(run):
    output = run("minibatches.py")
    assert numbers("own features: ", output)[0] < 0.7 and numbers("neighbours: ", output)[0] > 0.9


def test_graph_algorithms_describes_the_wheel(run):
    assert run("graph_algorithms.py").splitlines() == [
        "highest rank: node 0",
        "hops from node 1: [1, 0, 1, 2, 2, 2, 1, -1]",
        "triangles: 6",
    ]
