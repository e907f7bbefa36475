"""Our nodes beside saved-tensor hooks, checkpoints, inference mode and tensor subclasses."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from torchsparsefix import ops, prepare, sparse_mode

from ..drop_in.common import build, dense, features, indices_of, over, sparse, values_of
from ..support.samples import BSR, COO, CSC, CSR

CALLS = {
    "sparse.mm": torch.sparse.mm,
    "mean": lambda a, x: torch.sparse.mm(a, x, "mean"),
    "amax": lambda a, x: ops.spmm(a, x, "amax"),
    "addmm": lambda a, x: torch.sparse.addmm(x, a, x, beta=2, alpha=3),
    "vector": lambda a, x: a @ x[:, 0],
    "linear": lambda a, x: F.linear(x.T, a, x[:, 1]),
    "square": lambda a, x: (a @ a) @ x,
    "sddmm": lambda a, x: ops.sddmm(a, x, x.T) @ x,
    "softmax": lambda a, x: torch.sparse.softmax(a, 0) @ x,
    "attention": lambda a, x: F.scaled_dot_product_attention(x, x, x, a),
    "rows": lambda a, x: (a[torch.tensor([4, 0, 4])] * x[:, 0]) @ x,
    "row maxima": lambda a, x: a.amax(1) * x[:, 0],
}


def _gradients(call, layout, run=lambda function, *leaves: function(*leaves)):
    a = sparse(layout)
    leaves = values_of(a).clone().requires_grad_(), features().requires_grad_()

    def loss(values, x):
        with sparse_mode():
            return call(build(layout, indices_of(a), values), x).sin().sum()

    return torch.autograd.grad(run(loss, *leaves), leaves, allow_unused=True)


@over("call", CALLS)
@over("layout", [COO, CSC, BSR])
def test_a_hook_meets_no_integers(call, layout):
    met = set()

    def hooked(function, *leaves):
        with saved_tensors_hooks(lambda t: met.add(t.dtype) or t, lambda t: t):
            return function(*leaves)

    assert_close(_gradients(call, layout, hooked), _gradients(call, layout))
    assert met == {torch.float32}


def test_a_hook_that_rounds_leaves_the_gradient_in_its_row():
    a = torch.sparse_coo_tensor([[0], [301]], [1.0], (1000, 1000))
    x = torch.ones(1000, 1, requires_grad=True)
    with saved_tensors_hooks(lambda t: (t.dtype, t.bfloat16()), lambda p: p[1].to(p[0])):
        loss = torch.sparse.mm(a, x).sum()
    loss.backward()
    assert x.grad.nonzero().tolist() == [[301, 0]]


@over("layout", [COO, CSR])
@over("hooks", {"none": contextlib.nullcontext, "identity": lambda: saved_tensors_hooks(*_SAME)})
def test_a_change_of_the_pattern_before_backward_is_noticed(hooks, layout):
    a, x = sparse(layout), features().requires_grad_()
    with hooks():
        out = torch.sparse.mm(a, x)
    indices_of(a)[-1].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


_SAME = (lambda t: t, lambda t: t)


def _product_with_a_passing_matrix(x, memory):
    a = sparse(CSR)
    memory.append(StorageWeakRef(a.col_indices().untyped_storage()))
    return torch.sparse.mm(a, x)


def test_a_checkpoint_frees_the_indices_at_once():
    x, memory = features().requires_grad_(), []
    out = checkpoint(_product_with_a_passing_matrix, x, memory, use_reentrant=False)
    assert memory[0].expired()
    out.sum().backward()
    assert_close(x.grad, dense().T @ torch.ones(6, 3))


def test_indices_kept_from_a_hook_are_freed_by_backward():
    memory = []
    with saved_tensors_hooks(*_SAME):
        out = _product_with_a_passing_matrix(features().requires_grad_(), memory)
    assert not memory[0].expired()
    out.sum().backward()
    assert memory[0].expired()


def _selectively(saves):
    def policy(context, op, *args, **options):
        return CheckpointPolicy.MUST_SAVE if saves(str(op)) else CheckpointPolicy.PREFER_RECOMPUTE

    def run(function, *leaves):
        contexts = lambda: create_selective_checkpoint_contexts(policy)  # noqa: E731
        return checkpoint(function, *leaves, use_reentrant=False, context_fn=contexts)

    return run


@over("call", CALLS)
@over("saves", {"products": lambda name: "mm" in name, "all": lambda name: "sparse_" not in name})
def test_a_selective_checkpoint_gives_the_same_gradients(saves, call):
    assert_close(_gradients(call, CSR, _selectively(saves)), _gradients(call, CSR))


def test_a_selective_checkpoint_skips_no_write_of_a_product_with_few_entries():
    a = torch.sparse_coo_tensor([[7], [3]], [2.0], (20_000, 20_000))
    x = torch.ones(2, 20_000, requires_grad=True)
    _selectively(lambda name: "mm" in name)(lambda x: ops.spmm(x, a).square().sum(), x).backward()
    assert x.grad.nonzero().tolist() == [[0, 7], [1, 7]] and x.grad.sum() == 16


@over("call", CALLS)
@over("layout", [COO, CSR])
def test_a_matrix_on_arrays_from_inference_mode_lets_the_features_learn(call, layout):
    a, found = sparse(layout), []
    with torch.inference_mode():
        arrays = [x.clone() for x in indices_of(a)], values_of(a).clone()
    for matrix in (a, build(layout, *arrays)):
        x = features().requires_grad_()
        with sparse_mode():
            found += torch.autograd.grad(call(matrix, x).sum(), x)
    assert_close(*found)


@over("call", {name: CALLS[name] for name in ("sparse.mm", "amax", "addmm")})
@over("layout", [COO, CSR])
def test_a_subclass_sees_no_call_of_the_backward_pass(call, layout):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    a, twin, x = sparse(layout).requires_grad_(), sparse(layout).requires_grad_(), features()
    loss = call(a, x.as_subclass(Watched)).as_subclass(torch.Tensor).sum()
    seen.clear()
    loss.backward()
    call(twin, x).sum().backward()
    assert seen == [] and type(a.grad) is torch.Tensor
    assert_close(a.grad.to_dense(), twin.grad.to_dense())


def test_a_square_of_a_huge_prepared_matrix_has_no_dense_gradient():
    side = 10**6  # which would be 4 TB
    p = prepare(torch.sparse_coo_tensor([[0, 5], [5, 9]], [2.0, 3.0], (side, side)))
    values = p.values().clone().requires_grad_()
    a = p.with_values(values)
    torch.sparse.mm(a @ a, torch.ones(side, 1)).sum().backward()
    assert values.grad.tolist() == [3, 2]
