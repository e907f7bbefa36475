"""The examples with larger models, on small ones that are built in place."""

import sys

import pytest
import torch

from examples import gcn, gradual_pruning, graph_transformer, inverse_problem, prune_transformer

from .printed import numbers


def test_pruned_transformer_matches_the_dense_one_and_is_smaller(capsys):
    model, x = torch.nn.TransformerEncoderLayer(32, 2, 256, batch_first=True), torch.randn(2, 5, 32)
    prune_transformer.compare(model, lambda model: model(x), 0.9)
    output = capsys.readouterr().out
    assert "2 sparse layers keep 1,638 of 16,384 weights" in output
    assert numbers("at most ", output)[0] < 1e-5
    dense, sparse = numbers(" ms +", output)
    assert sparse < dense


def test_gradual_pruning_matches_masked_dense_layers(capsys, monkeypatch):
    monkeypatch.setattr(gradual_pruning, "STEPS_PER_ROUND", 8)
    gradual_pruning.main()
    output = capsys.readouterr().out
    assert "240 of 2400 weights are left" in output
    assert numbers("at most ", output)[0] < 1e-9 and numbers("accuracy ", output)[0] > 70


def test_pruning_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match="pip install transformers"):
        prune_transformer.main([])


def test_compiled_graph_transformer_learns(capsys):
    graph_transformer.train(gcn.generate(nodes=200, words=60, classes=3), 40, "eager")
    output = capsys.readouterr().out
    losses = numbers("loss ", output)
    assert losses[-1] < losses[0] * 0.7 and numbers("accuracy ", output)[0] > 70


def test_gradient_descent_through_a_solve_recovers_the_conductivity(capsys):
    inverse_problem.main(side=10, steps=100)
    errors = numbers("off by ", capsys.readouterr().out)
    assert errors[0] > 15 and errors[-1] < 3
