"""What `accelerate` leaves to PyTorch Geometric's own code, and how it is undone."""

import functools
import subprocess
import sys
import warnings

import pytest
import torch
from torch.testing import assert_close

from torchsparsefix._geometric import layers
from torchsparsefix.geometric import accelerate

from .common import EDGES, NODES, WIDTH, assert_unchanged, edges, forms_messages, leaf, results
from .custom import Layer, program

pytestmark = pytest.mark.filterwarnings("ignore")
geometric = pytest.importorskip("torch_geometric")


def test_transforms_and_traces_take_the_old_path():
    layer, x, w = Layer(), torch.randn(NODES, WIDTH), torch.randn(EDGES, 1)
    call = functools.partial(layer, edge_index=edges(), w=w)
    programs = (
        lambda: torch.func.grad(lambda x: call(x).square().sum())(x),
        lambda: torch.vmap(call)(torch.stack([x, -x])),
        lambda: torch.func.jvp(call, (x,), (x,)),
        lambda: torch.jit.trace(lambda *args: layer(*args), (x, edges(), w))(
            -x, edges().flip(0), w
        ),
    )
    expected = [run() for run in programs]
    with accelerate():
        assert_close([run() for run in programs], expected)


@pytest.mark.sweep
def test_compiled_and_scripted_layers_and_messages_are_unchanged():
    x, layer = leaf(NODES, WIDTH), geometric.nn.AGNNConv().double()
    with accelerate():
        made = torch.jit.script(layer), torch.compile(layer, backend="aot_eager", fullgraph=True)
        for other in made:
            assert_close(
                results(lambda f=other: f(x, edges()), [x]), results(lambda: layer(x, edges()), [x])
            )

    def message(i: torch.Tensor, j: torch.Tensor, w: torch.Tensor):
        return (j * w).sin() + i

    for function in (torch.jit.script(message), torch.compile(message, backend="aot_eager")):
        assert_unchanged(*program(Layer(function)))


@pytest.mark.parametrize(
    "step", ["message_forward_pre", "message_forward", "aggregate_forward_pre"]
)
def test_hooks_get_ordinary_tensors(step):
    layer, seen = Layer(), []
    getattr(layer, f"register_{step}_hook")(lambda _, inputs, *out: seen.extend(inputs[0].values()))
    with accelerate():
        program(layer)[0]()
    assert {type(x) for x in seen if torch.is_tensor(x)} == {torch.Tensor}


def test_an_explanation_is_unchanged():
    layer, mask = Layer(), leaf(EDGES)
    geometric.explain.algorithm.utils.set_masks(layer, mask, edges())
    call, inputs = program(layer)
    assert_unchanged(call, [*inputs, mask])


@pytest.mark.parametrize(("end", "value"), [(0, -1), (0, NODES), (1, -1), (1, NODES)])
def test_a_bad_index_raises_as_before(end, value):
    layer, index, errors = geometric.nn.SimpleConv(), edges(), []
    index[end, 5] = value
    for context in (warnings.catch_warnings, accelerate):
        with context(), pytest.raises((IndexError, RuntimeError, ValueError)) as caught:
            layer(torch.ones(NODES, WIDTH), index)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_only_the_call_that_accelerated_undoes_it():
    before, softmax = dict(vars(geometric.nn.MessagePassing)), geometric.utils.softmax
    with accelerate():
        with accelerate():
            pass
        assert vars(geometric.nn.MessagePassing) != before
    assert vars(geometric.nn.MessagePassing) == before
    assert geometric.utils.softmax is geometric.nn.conv.gat_conv.softmax is softmax


def test_small_graphs_take_the_old_path(monkeypatch):
    monkeypatch.undo()
    assert forms_messages(*program(Layer()))


def test_other_internals_are_left_alone_with_one_warning(monkeypatch):
    base = geometric.nn.MessagePassing
    monkeypatch.setattr(layers._State, "has_warned", False)
    monkeypatch.setattr(base, "_index_select", lambda self, rows: rows)
    before = dict(vars(base))
    with pytest.warns(UserWarning, match="_index_select works otherwise") as caught:
        accelerate(), accelerate()
    assert len(caught) == 1 and vars(base) == before


@pytest.mark.sweep
def test_the_import_does_not_load_pytorch_geometric():
    code = "import sys, torchsparsefix as t; t.geometric, t.optim; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "torch_geometric" not in done.stdout.split()
