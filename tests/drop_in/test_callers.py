"""A result depends on its arguments alone, and PyTorch's formulas work however they are reached."""

import contextlib
import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from torchsparsefix._stock import formulas

from ..support.samples import COO, CSR
from .common import (
    COMPRESSED,
    assert_stands_for,
    build,
    dense,
    features,
    indices_of,
    over,
    sparse,
    unsorted_arrays,
    values_of,
)


def _decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **options):
        return function(*args, **options)

    return wrapper


class _Relay(TorchDispatchMode):
    @_decorated
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _nested_modes():
    with contextlib.ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(_Relay())
        yield


def _by_the_engine(loss):
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward(
        (loss,), (torch.ones(()),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def _on_an_engine_thread(loss, depth=62):
    """Backward passes nested over 60 deep move to a thread of the engine's, as a GPU's run on."""
    if not depth:
        assert threading.current_thread() is not threading.main_thread()
        return loss.backward()
    outer = torch.ones((), requires_grad=True)
    outer.register_hook(lambda _: _on_an_engine_thread(loss, depth - 1))
    outer.backward()


BACKWARDS = {
    "backward": torch.Tensor.backward,
    "engine": _by_the_engine,
    "engine thread": _on_an_engine_thread,
    "modes": _nested_modes()(torch.Tensor.backward),
    "engine in modes": _nested_modes()(_by_the_engine),
}


@over("backward", BACKWARDS)
@over("function", {"sin": torch.sin, "clamp": lambda a: a.clamp(-3, 5.5), "erf": torch.erf})
def test_a_formula_works_however_the_engine_is_entered(function, backward):
    a, twin = sparse(COO).requires_grad_(), dense().requires_grad_()
    backward(function(a).sum())
    function(twin).sum().backward()
    assert_stands_for(a.grad.to_dense() * (twin != 0), twin.grad * (twin != 0))


def _in_a_hook(call):
    y = torch.ones(2, requires_grad=True).sin()
    y.register_hook(lambda _: call())
    y.grad_fn.register_hook(lambda *_: call())
    return y.sum()


def _in_a_checkpoint(call, **options):
    x = torch.ones(2, requires_grad=True)
    return checkpoint(lambda x: (call(), x.sin())[1], x, **options).sum()


PLACES = {
    "hook": _in_a_hook,
    "checkpoint": functools.partial(_in_a_checkpoint, use_reentrant=False),
    "reentrant checkpoint": functools.partial(_in_a_checkpoint, use_reentrant=True),
}


@over("backward", BACKWARDS)
@over("place", PLACES)
def test_the_code_of_a_user_is_no_formula(place, backward):
    a = build(CSR, *unsorted_arrays(CSR))
    want, batch, seen = a + a * 0.5, dense()[None].to_sparse(), []

    def call():
        got = a + a * 0.5
        assert got.col_indices().equal(want.col_indices()) and got.values().equal(want.values())
        with pytest.raises(NotImplementedError, match="cos would change"):
            a.cos()
        with pytest.raises(NotImplementedError, match="aten::view"):
            batch.view(6, 6)
        seen.append(formulas.running())

    backward(place(call))
    assert seen == ["", ""]


@over("backward", BACKWARDS)
@over("layout", COMPRESSED)
def test_gradients_of_an_unsorted_matrix_add_up_in_its_order(layout, backward):
    indices, values = unsorted_arrays(layout)
    a, x = build(layout, indices, values).requires_grad_(), features()
    backward(torch.sparse.mm(a, x).sum() + torch.sparse.mm(a, 2 * x).sum())
    stored = build(layout, indices, torch.ones_like(values)).to_dense()
    assert all(map(torch.equal, indices_of(a.grad), indices))
    assert_stands_for(a.grad, 3 * x.sum(1) * stored)


def _script(source):
    return torch.jit.CompilationUnit(source).call


DROPOUTS = {
    "scripted": lambda a: _script("def call(a):\n return torch.dropout(a, 0.5, True)\n")(a),
    "torch.dropout": lambda a: torch.dropout(a, 0.5, True),
    "in place": lambda a: F.dropout(a.clone(), 0.5, inplace=True),
    "nested modes": _nested_modes()(lambda a: F.dropout(a, 0.5)),
    "inference mode": torch.inference_mode()(lambda a: F.dropout(a, 0.5)),
}


@over("dropout", DROPOUTS)
@over("layout", [COO, CSR])
def test_dropout_draws_the_same_for_every_caller(layout, dropout):
    a = sparse(layout)
    torch.manual_seed(1)
    want = F.dropout(values_of(a), 0.5)
    torch.manual_seed(1)
    assert values_of(dropout(a)).equal(want)


@over("layout", [COO, CSR])
def test_only_the_blank_of_dropout_can_be_drawn_into(layout):
    """This rests on Python's `empty_like` passing options, and PyTorch's dropout passing none."""
    for blank in (torch.empty_like(sparse(layout)), -sparse(layout), sparse(layout).clone()):
        with pytest.raises(NotImplementedError, match="bernoulli_"):
            blank.bernoulli_(0.5)


@over("product", {"dense gradient": torch.mm, "sparse gradient": torch.sparse.mm})
@over("layout", [COO, CSR])
def test_the_fused_dropout_can_be_differentiated_twice(layout, product):
    a, x = sparse(layout).requires_grad_(), features().requires_grad_()
    dropped, mask = torch.native_dropout(a, 0.5, True)
    (grad,) = torch.autograd.grad(product(dropped, x).sum(), a, create_graph=True)
    kept = 2.0 * mask.to_dense()
    assert_stands_for(grad, kept * x.sum(1))
    if layout is COO or product is torch.sparse.mm:  # PyTorch has no gradient for dense * CSR
        (second,) = torch.autograd.grad(grad.to_dense().sum(), x)
        assert_stands_for(second, kept.sum(0)[:, None].expand_as(x))


class _Graph(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a = torch.nn.Parameter(sparse(CSR), requires_grad=False)

    def forward(self, x):
        return torch.mm(self.a, x)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_module_with_a_compressed_parameter_moves_and_is_cast():
    module = torch.jit.script(_Graph()).to("cpu").float()
    assert_stands_for(module(features()), dense() @ features())
    with pytest.warns(UserWarning, match="replaces it with a new one"):
        module.double()
    assert_stands_for(module(features().double()), (dense() @ features()).double())
