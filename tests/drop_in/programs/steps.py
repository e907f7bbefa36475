"""The lines that programs are made of. To cover another call, add a row.

A field stands for a live variable of some kind, and `generate.KINDS` defines them:

a, b    a sparse matrix             x, y    a dense matrix          t, u    either
v, w    a dense vector              s       a dense scalar          o       an optimizer
r       dense, requires grad        q       sparse, requires grad   g       either
learnt  a leaf that has a gradient  free    a leaf that requires none
m, n    a module
of      a leaf that requires grad, and that the line's other operand was computed from

A, X and T are a, x and t as destinations: the variable itself, its `.data` or its `detach()`.
`new` is a fresh name, `k` a number, `dim` 0 or 1, `flag` a Boolean and `layout` a conversion.

`generate` may put any line in the mode, and any expression under a checkpoint. It may also call
one of `FUNCTIONS` on prepared matrices.

Where PyTorch leaves it open whether a result shares memory with its operand, the call has two
twins, a view and a copy. Stock decides which of them a later write is held to.
"""

import re
from typing import NamedTuple


class Step(NamedTuple):
    code: str
    twins: tuple[str, ...]
    weight: float
    is_expression: bool = False


def do(code, *twins, weight=1.0):
    """A statement. With no twin, dense tensors run the same code."""
    return Step(code, twins or (code,), weight)


def let(code, *twins, weight=1.0):
    """An expression, whose result becomes a live variable."""
    statement = do(*(f"{{new}} = {text}" for text in (code, *twins)), weight=weight)
    return statement._replace(is_expression=True)


_VIEW_OR_COPY = "{a}.view_as({a})", "{a}.clone()"

ELEMENTWISE = [
    let("{a} + {b}", weight=3),
    let("{a} - {b}"),
    let("torch.add({t}, {a}, alpha={k})"),
    let("{x} + {a}"),
    let("{x} - {a}"),
    let("{a} * {b}", weight=2),
    let("{a} * {x}"),
    let("{x} * {a}"),
    let("{a} * {v}"),
    let("{a} * {s}"),
    let("{a} * {k}", weight=2),
    let("{k} * {t}"),
    let("{a} / {k}"),
    let("-{a}"),
    let("{a}.relu()", weight=2),
    let("{x}.relu()", weight=0.5),
    let("{x} * {y}"),
    let("{a} + empty({a})", "{a} + 0"),
    let("empty({a}) + {a}", "{a} + 0"),
]

PRODUCTS = [
    let("{a} @ {x}", weight=3),
    let("{x} @ {a}"),
    let("{a} @ {b}", "{a} @ {b}", "masked({a}) @ masked({b})"),
    let("{a} @ {v}"),
    let("torch.mm({a}, {x})"),
    let("torch.mv({a}, {v})"),
    let("torch.addmv({w}, {a}, {v}, alpha={k})"),
    let("torch.addmm({y}, {a}, {x}, beta={k})"),
    let("torch.addmm({y}, {x}, {a}, alpha={k})"),
    let("torch.addmm({v}, {a}, {x})"),
    let("torch.bmm({a}.unsqueeze(0), {x}.unsqueeze(0))[0]"),
    let("F.linear({a}, {x})"),
    let("F.linear({x}, {a}, {v})"),
    let("torch.sparse.mm({a}, {x})", "masked({a}) @ {x}", weight=6),
    let("torch.sparse.mm({x}, {a})", "{x} @ masked({a})", "{x} @ {a}"),
    let("torch.sparse.mm({a}, {b})", "masked({a}) @ masked({b})"),
    let("torch.sparse.mm({a}, {x}, 'sum')", "masked({a}) @ {x}", weight=2),
    let(
        "torch.sparse.addmm({y}, {a}, {x}, alpha={k})",
        "torch.addmm({y}, masked({a}), {x}, alpha={k})",
        weight=3,
    ),
]

CONVERSIONS = [
    let("{a}.to_dense()", "masked({a}).clone()", weight=2),
    let("{a}.to_dense(masked_grad=False)", "{a}.clone()"),
    # It may return its operand, so no right program counts on a copy.
    let("{a}.coalesce()", "{a}", weight=2),
    let("{a}.{layout}", *_VIEW_OR_COPY, weight=4),
    let("{x}.{layout}", "{x}.clone()", "masked({x}).clone()", weight=2),
    let("{a}.to(torch.complex128).to({a}.dtype)", weight=0.3),
    let("{t}.clone()", weight=2),
    let("copy.deepcopy({t})", weight=0.5),
    let("{a}.sum()", "masked({a}).sum()", "{a}.sum()"),
    let("torch.sparse.sum({a})", "masked({a}).sum()"),
    let("torch.sparse.sum({a}, {dim}).to_dense()", "masked({a}).sum({dim})"),
    let("{a}.coalesce().values().sum()", "masked({a}).sum()"),
    let("{a}.values().sum()", "masked({a}).sum()"),
]

VIEWS = [
    let("{a}.t()", weight=2),
    let("{t}.transpose(0, 1)"),
    let("{t}.detach()", weight=2),
    let("{t}.data", weight=2),
    let("{x}.t()"),
    let("{x}[1]"),
    let("{x}[:, 2]"),
    let("{x}[:, ::2]", weight=0.3),
    let("{x}.conj()", weight=0.3),
    let("{v}.expand(len({v}), -1)"),
    let("{v}[:, None].expand(-1, len({v}))", weight=0.5),
]

# Programs pair the values of a result with the indices of its operand.
ARRAYS = [
    let("like({a}, values({a}).detach() * {k})", "{a}.detach() * {k}", weight=3),
    let("like({a}, values({a}).detach())", "{a}.detach()", "{a}.detach().clone()", weight=2),
    let("like({a}, values({a} * {k}).detach())", "{a}.detach() * {k}"),
    let("like({a}, values({a} / {k}).detach())", "{a}.detach() / {k}", weight=0.5),
    let("like({a}, values({a} * {s}).detach())", "({a} * {s}).detach()", weight=0.5),
    # Stock multiplies by uninitialised memory when a 0-dimensional tensor stores nothing.
    let(
        "like({a}, values({a} * ({s}.abs() + 1).to_sparse()).detach())",
        "({a} * ({s}.abs() + 1)).detach()",
        weight=0.5,
    ),
    let("like({a}, values(-{a}).detach())", "-{a}.detach()", weight=0.5),
    let("like({a}, values({a}.relu()).detach())", "{a}.detach().relu()", weight=0.5),
    let("like({a}, values({a} + empty({a})).detach())", "{a}.detach().clone()", weight=0.5),
    do("values({a}.detach()).mul_({k})", "{a}.detach().mul_({k})", weight=2),
    do("_{new} = values({a})", "pass"),
]

UPDATES = [
    do("{A}.add_({b})", weight=3),
    do("{A}.sub_({b}, alpha={k})"),
    do("{A}.add_({a}, alpha={k})"),
    do("{A}.mul_({k}).add_({b})"),
    do("{A}.mul_({b})"),
    do("{A}.mul_({x})"),
    do("{A}.mul_({s})", weight=0.5),
    do("{A}.mul_({k})", weight=3),
    do("{A}.div_({k})"),
    do("{A}.neg_()"),
    do("{A}.relu_()"),
    do("{A}.zero_()", weight=0.3),
    do("{A}.copy_({b})", weight=0.5),
    do("{A}.t_()", weight=0.3),
    do("{a} += {b}"),
    do("{a} *= {k}"),
    do("{x} += {a}", weight=2),
    do("{X}.sub_({a}, alpha={k})"),
    do("{X}.mul_({k})", weight=2),
    do("{X}.relu_()"),
    do("{v}.mul_({k})"),
    do("{x} += {a} @ {x}"),
    do("{x} += torch.sparse.mm({a}, {x})", "{x} += masked({a}) @ {x}", weight=2),
    do("torch.add({a}, {b}, out={T})"),
    do("torch.add({y}, {a}, out={X})"),
    do("torch.mul({a}, {b}, out={T})"),
    do("torch.mul({b}, {k}, out={A})"),
    do("torch.neg({b}, out={A})", weight=0.5),
    # A dense product into one of its own factors is undefined, so these twins multiply copies.
    do("{X}.addmm_({a}, {y}, beta={k})", "{X}.addmm_({a}.clone(), {y}.clone(), beta={k})"),
    do("{v}.addmv_({a}, {w})", "{v}.addmv_({a}.clone(), {w}.clone())", weight=0.5),
    do("torch.mm({a}, {y}, out={X})", "torch.mm({a}.clone(), {y}.clone(), out={X})"),
    do(
        "torch.addmm({x}, {a}, {y}, out={X})",
        "torch.addmm({x}, {a}.clone(), {y}.clone(), out={X})",
    ),
]

AUTOGRAD = [
    do("{free}.requires_grad_()", weight=2),
    do("{g}.retain_grad()"),
    do("{g}.register_hook(lambda grad: None if grad is None else grad * {k})", weight=2),
    let("counter({g})"),
    let("NoGradient.apply({g})", weight=3),
    let("Reversed.apply({g})"),
    let("{learnt}.grad"),
    do("{learnt}.grad.mul_({k})"),
    do("{learnt}.grad = None", weight=0.5),
    let(
        "checkpoint(lambda a, x: torch.sparse.mm(a, x) * x, {a}, {r}, use_reentrant={flag})",
        "checkpoint(lambda a, x: (masked(a) @ x) * x, {a}, {r}, use_reentrant={flag})",
    ),
    let("checkpoint(lambda a, x: (a * 2) @ x, {a}, {r}, use_reentrant={flag})"),
    do(
        "with FlopCounterMode(display=False): "
        "{new} = checkpoint(torch.sparse.mm, {a}, {r}, use_reentrant=False)",
        "{new} = masked({a}) @ {r}",
        weight=0.3,
    ),
    let("torch.autograd.grad(weighted({r} * {r}), {of}, create_graph=True)[0]", weight=4),
    let("torch.autograd.grad(weighted({r}), {of}, retain_graph=True)[0]"),
    let(
        "torch.autograd.grad(weighted({q}.to_dense() ** 2), {of}, create_graph=True)[0]",
        "torch.autograd.grad(weighted(masked({q}) ** 2), {of}, create_graph=True)[0]",
        weight=2,
    ),
]

BACKWARD = [
    do("weighted({r}).backward(retain_graph={flag})", weight=6),
    do("{r}.sum().backward(retain_graph={flag})"),
    do(
        "weighted({q}.to_dense()).backward(retain_graph={flag})",
        "weighted(masked({q})).backward(retain_graph={flag})",
        weight=3,
    ),
    do(
        "weighted(torch.sparse.mm({q}, {x})).backward(retain_graph={flag})",
        "weighted(masked({q}) @ {x}).backward(retain_graph={flag})",
        weight=2,
    ),
    do("{q}.backward({q}.detach() * {k}, retain_graph={flag})"),
]

TRAINING = [
    let(
        "F.embedding(torch.tensor([2, 0, 2, 3]), {r}, sparse=True)",
        "F.embedding(torch.tensor([2, 0, 2, 3]), {r})",
        weight=2,
    ),
    do("torch.optim.SGD([{learnt}], lr=0.5).step()", weight=2),
    do("torch.optim.Adagrad([{learnt}], lr=0.5, eps=1).step()", weight=0.5),
    do("{new} = torch.optim.SGD([{learnt}], lr=0.5, momentum=0.5); {new}.step()", weight=3),
    do("{o}.step()", weight=4),
    do("{o}.zero_grad(set_to_none={flag})"),
    do("{learnt}.data.add_({learnt}.grad, alpha={k})", weight=2),
]

# Stock lacks slices and index tensors, so a program cannot hold them. These are the calls that it
# has, and that now pass through our kernels. A matrix stays 4 x 4, as the other lines need.
INDEXING = [
    let("{a}[1].to_dense()", "masked({a})[1].clone()", "{a}[1].clone()"),
    let("{a}[:, 2].to_dense()", "masked({a})[:, 2].clone()", "{a}[:, 2].clone()"),
    let("{a}[1, 2].clone()"),
    let("{a}.index_select({dim}, torch.tensor([2, 0, 2, 3]))", weight=2),
    let("{a}.T", "{a}.T", "{a}.T.clone()"),
    let("{a}.mT", "{a}.mT", "{a}.mT.clone()"),
    let("{a}.permute(0, 1)", *_VIEW_OR_COPY),
    let("{a}.unsqueeze({dim}).select({dim}, 0)", *_VIEW_OR_COPY),
    let("torch.cat([{a}, {b}], {dim}).index_select({dim}, torch.tensor([1, 7, 4, 1]))"),
    let("torch.stack([{a}, {b}])[1]"),
    let("torch.stack({a}.unbind({dim}))"),
    let("copy.deepcopy(torch.nn.Parameter({t}.detach()))", weight=0.5),
    do("{a}.data = {b}.detach().to_sparse().clone()", "{a}.data = {b}.detach().clone()"),
    do("{a}.data = {a}.data.clone()", weight=0.5),
    do("{a}.data *= {k}", weight=0.5),
]

VALUES = [
    let("{a}.abs()", weight=0.5),
    let("{a}.sign()", weight=0.3),
    let("{a}.tanh()", weight=0.5),
    let("{a}.round()", weight=0.3),
    let("{a}.nan_to_num()", weight=0.3),
    let("{a} ** 2", weight=0.5),
    let("{a} / ({s}.abs() + 1)", weight=0.5),
    let("{a} // 2", weight=0.3),
    let("{a}.div(2, rounding_mode='trunc')", weight=0.3),
    let("{a}.long().to({a}.dtype)", weight=0.5),
    let("{a}.bool().to({a}.dtype)", weight=0.3),
    let("{a}.sum({dim}).to_dense()", weight=0.5),
    let("{a}.sum({dim}, keepdim=True).to_dense().sum()", weight=0.5),
    let("{a}.norm()", weight=0.3),
    let("{a}.any().to({a}.dtype)", weight=0.3),
    # Each repeat in a mask gets the whole value, and a sum of uncoalesced tensors has repeats.
    let("{x}.sparse_mask(unique({a}))", "{x} * ({a} != 0)", weight=0.5),
    let("{a}.sparse_mask(unique({b}))", "{a} * ({b} != 0)", weight=0.5),
    let(
        "torch.sparse.softmax({a}, {dim})",
        "{a}.masked_fill({a} == 0, -1e9).softmax({dim}) * ({a} != 0)",
        weight=0.5,
    ),
    let("torch.sparse.sampled_addmm({a}, {x}, {y})", "{a} + ({x} @ {y}) * ({a} != 0)"),
    let("like({a}, values({a}.abs()).detach())", "{a}.detach().abs()", weight=0.5),
    do("{A}.abs_()", weight=0.5),
    do("{A}.floor_()", weight=0.3),
    do("{A}.floor_divide_(2)", weight=0.3),
    do("torch.abs({b}, out={A})", weight=0.5),
    do("torch.div({b}, {k}, out={A})", weight=0.3),
]

PREPARED = [
    let("torch.sparse.mm(prepared({a}), {x})", "masked({a}) @ {x}", weight=2),
    let("torch.sparse.mm(prepared({a}).t(), {x})", "masked({a}).t() @ {x}"),
    let("{x} @ (prepared({a}.detach()) * {k})", "{x} @ ({a}.detach() * {k})"),
    let("prepared({a}).to_dense()", "masked({a}).clone()"),
]

OPS = [
    let("by_ops('add', {a}, {b})", "masked({a}) + masked({b})"),
    let("by_ops('add', {x}, {a})", "{x} + masked({a})", weight=0.5),
    let("by_ops('mul', {a}, {b})", "masked({a}) * masked({b})"),
    let("by_ops('mul', {a}, {x})", "masked({a}) * {x}"),
    let("by_ops('spmm', {a}, {x})", "masked({a}) @ {x}", weight=2),
    let("by_ops('spmm', {x}, {a})", "{x} @ masked({a})"),
    let("by_ops('spmm', {a}, {v})", "masked({a}) @ {v}", weight=0.5),
    let("by_ops('spmm', {a}, {b})", "masked({a}) @ masked({b})"),
    let("by_ops('to_dense', {a})", "masked({a}).clone()", weight=0.5),
    let("by_ops('sddmm', {a}, {x}, {y})", "({x} @ {y}) * ({a} != 0)"),
]

# Stock lacks these for some layouts or for all, so they always go through `densified`.
BEYOND_STOCK = [
    let("{a}.triu()"),
    let("{a}.tril(-1) + {b}"),
    let("{a}.flip({dim})"),
    let("{a} + {a}.t()"),
    let("{a} @ {a}"),
    let("{a}.sum({dim})"),
    let("{a}.diagonal()"),
    let("{a}.trace()"),
    let("{a}[1]"),
    let("{a}[torch.arange(len({a})) * 2 % len({a})]"),
    let("{a}[:, torch.arange(len({a})).flip(0)]"),
    let("torch.cat([{a}[1:], {b}[:1]])"),
    let("torch.cat([{a}[:, 2:], {b}[:, :2]], 1)"),
    let("{a} / ({a}.abs().sum(1, keepdim=True) + 1)"),
    let("{a} * {v}[:, None] * {w}"),
    let("torch.addcmul({x}, {a}, {y})"),
    let("torch.einsum('ij,kj->ik', {a}, {x})"),
]

NEW_MODULES = [
    let("layer({x}, {first})", weight=6),
    let("Graph({a}.detach().clone())", weight=2),
    let("Graph(prepared({a}.detach().clone()))", weight=3),
]

MODULES = [
    let("{m}({x})", weight=8),
    let("copy.deepcopy({m})", weight=3),
    let("torch.func.functional_call({m}, {n}.state_dict(), {x})", weight=4),
    *(
        do(f"forget({{m}}); {load}", weight=3)
        for load in (
            "{m}.load_state_dict({n}.state_dict())",
            "{m}.load_state_dict(copy.deepcopy({n}.state_dict()), assign=True)",
            "{m}.load_state_dict(saved_and_loaded({n}.state_dict()))",
            "loaded_in_place({m}, {n}.state_dict())",
            "emptied_and_loaded({m}, {n}.state_dict())",
        )
    ),
    do("{m}.float().double()", weight=2),
    do("forget({m}); {m}.matrix.data.mul_({k})"),
    do("{m}.matrix.t().mul_({k})"),
    do("{m}.values.data.mul_({k})"),
    do("torch.optim.SGD({m}.parameters(), lr=0.5).step()", weight=3),
]

# Each of these returns a new tensor, whichever way it is called.
FUNCTIONS = [x for x in ELEMENTWISE + PRODUCTS + VALUES if x.is_expression]
FUNCTIONS = [x for x in FUNCTIONS if not re.search(r"like\(|empty\(|unique\(", x.code)]
STEPS = ELEMENTWISE + PRODUCTS + CONVERSIONS + VIEWS + ARRAYS + UPDATES + AUTOGRAD
STEPS += BACKWARD + TRAINING + VALUES + INDEXING + PREPARED + OPS + BEYOND_STOCK
AFTER_BACKWARD = BACKWARD + TRAINING + [step for step in AUTOGRAD if "{learnt}" in step.code]
