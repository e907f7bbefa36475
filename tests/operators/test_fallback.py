"""A call with no sparse kernel runs on dense copies if they are no larger, or says what to do."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torchsparsefix

from ..support.samples import PLAIN_FORMS, dense_of

X = (torch.arange(24.0).view(4, 6) * 7 % 11 + 1) / 13
TARGET = X.flip(1) * (torch.arange(24).view(4, 6) % 5 < 2)


def through(function):
    """Hand a dense function's backward pass the gradient of a product with the sparse tensor."""
    return lambda x, a: (a * function(x)).sum()


LOSSES = """mse_loss smooth_l1_loss huber_loss cross_entropy soft_margin_loss poisson_nll_loss
    binary_cross_entropy binary_cross_entropy_with_logits kl_div"""
CALLS = {
    **{name: getattr(F, name) for name in LOSSES.split()},
    "no reduction": functools.partial(F.mse_loss, reduction="none"),
    "a sparse prediction": lambda x, a: F.mse_loss(a, x),
    "a weighted loss": functools.partial(F.binary_cross_entropy_with_logits, pos_weight=X[0]),
    "a Poisson likelihood": lambda x, a: torch.xlogy(a, x * 2),
    "addcmul": lambda x, a: torch.addcmul(x, a, x.sin()),
    "a view": through(lambda x: x.t().reshape(4, 6)),
    "a cast": through(lambda x: -x.double().float().exp()),
    "cumsum": through(lambda x: x.cumsum(1)),
    "sigmoid": through(torch.sigmoid),
    "gelu": through(F.gelu),
    "softmax": through(lambda x: x.softmax(1)),
    "layer_norm": through(lambda x: F.layer_norm(x, (6,))),
    "convolution": through(lambda x: F.conv1d(x, X[:, :4, None])),
}


def outcome(call, a):
    x = X.clone().requires_grad_()
    result = call(x, a)
    return result, dense_of(torch.autograd.grad(result.sum(), x)[0])


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_a_dense_function_takes_a_sparse_tensor(name, form):
    a = TARGET.to_sparse(layout=form.layout, blocksize=form.block or None)
    assert_close(outcome(CALLS[name], a), outcome(CALLS[name], TARGET))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_dense_destination_is_written(layout):
    a, x, out = TARGET.to_sparse(layout=layout), X.clone(), torch.empty(0)
    assert x.atan2_(a) is x and torch.atan2(X, a, out=out) is out
    assert_close([x, out], [X.atan2(TARGET)] * 2)


def test_a_coo_gradient_that_stock_hands_to_a_dense_leaf_stays_sparse():
    x = X.clone().requires_grad_()
    (TARGET.to_sparse() * (x * 2)).sum().backward()
    assert x.grad.is_sparse and torch.equal(x.grad.to_dense(), 2 * TARGET)


def test_repeats_are_summed_and_bad_indices_refused():
    x = torch.zeros(2)
    assert F.mse_loss(x, torch.sparse_coo_tensor([[1, 1]], [1.0, 3.0], (2,))) == 8
    with pytest.raises(RuntimeError, match="is 5, out of bounds"):
        F.mse_loss(x, torch.sparse_coo_tensor([[5]], [1.0], (2,)))


REFUSED = {
    "no dense operand": (lambda a: a.cumsum(0), r"a\.to_dense\(\), which takes 96 bytes"),
    "elementwise": (torch.lgamma, r"a\.coalesce\(\)\.values\(\)"),
    "a smaller dense operand": (lambda a: torch.atan2(a, X[0]), "to_dense"),
    "an expanded dense operand": (lambda a: torch.atan2(a, X[0].expand(4, 6)), "to_dense"),
    "a larger result": (lambda a: torch.atan2(a[:, :1], X[:1]), "to_dense"),
    "a sparse destination": (lambda a: a.atan2_(X), "Compute a dense result"),
    "a sparse out": (lambda a: torch.atan2(X, X, out=a), "Compute a dense result"),
    "an alias": (lambda a: X.clone().set_(a), "Could not run"),
    "softmax": (lambda a: a.softmax(1), "torch.sparse.softmax"),
    "an inverse": (lambda a: torch.linalg.inv(a[:, :4]), "torch.linalg.solve"),
}


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_says_what_to_write_instead(name, layout):
    (call, advice), a = REFUSED[name], TARGET.to_sparse(layout=layout)
    with pytest.raises(NotImplementedError, match=advice) as caught:
        call(a)
    assert str(caught.value).startswith("Could not run 'aten::") and len(str(caught.value)) < 500
    assert_close(a.to_dense(), TARGET)


def test_another_librarys_operator_is_not_handed_dense_copies():
    with torch.library._scoped_library("fallback_test", "DEF") as library:
        library.define("second(Tensor x, Tensor y) -> Tensor")
        library.impl("second", lambda x, y: y.clone(), "CPU")
        with pytest.raises(NotImplementedError, match="'fallback_test::second'.*'SparseCPU'"):
            torch.ops.fallback_test.second(X, TARGET.to_sparse())


def test_unpatching_removes_the_fallback():
    with torchsparsefix.unpatched(), pytest.raises(NotImplementedError, match="these backends"):
        F.mse_loss(X, TARGET.to_sparse())
