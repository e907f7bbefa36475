"""A call that keeps a pattern keeps its entries in their order, and reorders no shared array."""

import torch

from ..support.samples import COO, CSR
from .common import (
    COMPRESSED,
    LAYOUTS,
    SIDE,
    assert_stands_for,
    build,
    dense,
    features,
    indices_of,
    over,
    sparse,
    to_layout,
    unsorted_arrays,
    values_of,
)

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.complex64]


def _three(a):
    return torch.tensor(3, dtype=a.dtype, device=a.device)


def _nothing(a):
    zeros = torch.zeros(SIDE, SIDE, dtype=a.dtype, device=a.device)
    return to_layout(zeros, a.layout)


# Each with the factor that it applies.
KEEPING = {
    "a * 3": (lambda a: a * 3, 3),
    "3 * a": (lambda a: 3 * a, 3),
    "a * tensor": (lambda a: a * _three(a), 3),
    "a * sparse tensor": (lambda a: a * _three(a).to_sparse(), 3),
    "-a": (torch.neg, -1),
    "a + empty": (lambda a: a + _nothing(a), 1),
    "empty + a": (lambda a: _nothing(a) + a, 1),
    "empty - a": (lambda a: _nothing(a) - a, -1),
    "clone": (torch.clone, 1),
}
UPDATES = {
    "mul_": (lambda a: a.mul_(3), 3),
    "mul_ by a tensor": (lambda a: a.mul_(_three(a)), 3),
    "out": (lambda a: torch.mul(a, _three(a), out=a), 3),
    "neg_": (torch.Tensor.neg_, -1),
    "add_ of empty": (lambda a: a.add_(_nothing(a)), 1),
}


@over("case", KEEPING)
@over("layout", LAYOUTS)
@over("dtype", DTYPES)
def test_the_values_of_a_result_go_with_the_indices_of_its_operand(dtype, layout, case, device):
    (call, factor), (indices, values) = case, unsorted_arrays(layout, dtype, device)
    result = call(build(layout, indices, values))
    assert values_of(result).equal(values * factor)
    assert all(map(torch.equal, indices_of(result), indices))


@over("name", ["a * 3", "a * sparse tensor", "a + empty", "empty + a"])
@over("layout", [COO, CSR])
def test_repeated_entries_stay_apart(name, layout):
    columns, values = torch.tensor([4, 1, 4]), torch.tensor([0.5, 2.0, 8.0])
    pointers = torch.tensor([0, 0, 3, 3, 3, 3, 3])
    indices = [pointers, columns] if layout is CSR else [torch.stack([columns * 0 + 1, columns])]
    call, factor = KEEPING[name]
    result = call(build(layout, indices, values))
    assert values_of(result).equal(values * factor)
    assert all(map(torch.equal, indices_of(result), indices))


@over("case", UPDATES)
@over("layout", LAYOUTS)
@over("dtype", DTYPES)
def test_an_update_spares_a_matrix_on_the_same_indices(dtype, layout, case, device):
    (update, factor), (indices, values) = case, unsorted_arrays(layout, dtype, device)
    a, sibling = build(layout, indices, values), build(layout, indices, values * 2)
    update(a)
    assert_stands_for(a, dense(dtype, device) * factor)
    assert_stands_for(sibling, dense(dtype, device) * 2)


@over(
    "call",
    {
        "product": lambda a: a @ features(),
        "transposed product": lambda a: a.t() @ features(),
        "sparse product": lambda a: a @ a,
        "add": lambda a: a + sparse(a.layout),
        "mul": lambda a: a * a,
        "into dense": lambda a: dense().add_(a),
        "to_dense": torch.Tensor.to_dense,
        "conversion": lambda a: a.to_sparse(layout=CSR if a.is_sparse else COO),
        "backward": lambda a: torch.sparse.mm(a.requires_grad_(), features()).sum().backward(),
    },
)
@over("layout", LAYOUTS)
def test_reading_a_matrix_leaves_its_arrays_as_they_are(layout, call):
    indices, values = unsorted_arrays(layout)
    call(build(layout, indices, values))
    want_indices, want_values = unsorted_arrays(layout)
    assert values.equal(want_values) and all(map(torch.equal, indices, want_indices))


@over("layout", COMPRESSED)
@over("multiply", {"mm": torch.sparse.mm, "addmm": lambda a, x: torch.sparse.addmm(x, a, x)})
def test_the_gradient_of_an_unsorted_compressed_matrix_has_its_order(multiply, layout):
    indices, values = unsorted_arrays(layout)
    a, upstream = build(layout, indices, values).requires_grad_(), features() + 3
    multiply(a, features()).backward(upstream)
    stored = build(layout, indices, torch.ones_like(values)).to_dense()
    assert all(map(torch.equal, indices_of(a.grad), indices))
    assert_stands_for(a.grad, upstream @ features().T * stored)


@over("layout", COMPRESSED)
def test_relu_gates_the_right_entries_of_an_unsorted_matrix(layout):
    a, upstream = build(layout, *unsorted_arrays(layout)).requires_grad_(), features() + 3
    torch.sparse.mm(torch.relu(a), features()).backward(upstream)
    assert_stands_for(a.grad, upstream @ features().T * (dense() > 0))
