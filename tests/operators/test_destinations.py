"""In-place and ``out=`` forms: aliasing, views, and refusals that leave the destination alone."""

import itertools

import pytest
import torch

from ..support.samples import (
    COO,
    DTYPES,
    FORMS,
    PLAIN_FORMS,
    arrays,
    assert_canonical,
    assert_equal,
    assert_stores,
    dense_sample,
    seeded,
    sparse_sample,
)

SHAPE = (6, 6)
MATRIX_FORMS = [form for form in FORMS if form.holds(SHAPE)]
WRITABLE = [[], ["int32"], ["strided"], ["offset"], ["conj", "neg"], ["strided indices"]]


def snapshot(tensor):
    return tensor.shape, [array.tolist() for array in arrays(tensor)]


def refuses(destination, call, match):
    before = snapshot(destination)
    with pytest.raises(RuntimeError, match=match):
        call()
    assert snapshot(destination) == before


@pytest.mark.parametrize("name", ["add_", "sub_", "mul_"])
@pytest.mark.parametrize("shape", [SHAPE, (2, 4, 6)])
def test_in_place_keeps_the_format_and_matches_dense(name, shape, device):
    rng = seeded(name, shape)
    forms = [form for form in FORMS if form.holds(shape)]
    for left, right, storage in itertools.product(forms, forms, WRITABLE[::2] + WRITABLE[3:4]):
        dtype = rng.choice(DTYPES[1:])
        a = sparse_sample(rng, left, shape, dtype, storage=storage, device=device)
        b = sparse_sample(rng, right, shape, dtype, device=device)
        before = [array.clone() for array in arrays(a.tensor)[:-1]]
        index_dtype = before[0].dtype
        assert getattr(a.tensor, name)(b.tensor) is a.tensor
        assert_equal(a.tensor, getattr(a.dense, name)(b.dense))
        assert (a.tensor.layout, arrays(a.tensor)[0].dtype) == (left.layout, index_dtype)
        assert_stores(a.tensor, a.stored & b.stored if name == "mul_" else a.stored | b.stored)
        kept_its_order = all(map(torch.equal, before, arrays(a.tensor)[:-1]))
        if left.layout is not COO and "strided" not in storage and not kept_its_order:
            assert_canonical(a.tensor)


@pytest.mark.parametrize("function", [torch.add, torch.mul, torch.mm])
@pytest.mark.parametrize("form", MATRIX_FORMS, ids=str)
def test_out_may_be_an_operand_or_have_another_layout(function, form, device):
    rng = seeded(function.__name__, form)
    for choice in ["a", "b", "both", "dense", "empty", *PLAIN_FORMS]:
        a, b = (sparse_sample(rng, form, SHAPE, torch.float32, None, [], device) for _ in "ab")
        b = a if choice == "both" else b
        if choice in PLAIN_FORMS:
            out = sparse_sample(rng, choice, SHAPE, torch.float32, None, [], device).tensor
        elif choice == "empty":
            out = sparse_sample(rng, form, (0, 0), torch.float32, "empty", [], device).tensor
        else:
            out = {"b": b.tensor, "dense": torch.ones(0, device=device)}.get(choice, a.tensor)
        layout = out.layout
        assert function(a.tensor, b.tensor, out=out) is out
        assert out.layout is layout
        assert_equal(out, function(a.dense, b.dense))


@pytest.mark.parametrize("form", MATRIX_FORMS, ids=str)
@pytest.mark.parametrize(
    "view",
    [lambda x: x[1, :6, :6], lambda x: x[0, ::2, ::2], lambda x: x[1, 3:9, 2:8].t()],
    ids=["offset", "strided", "transposed"],
)
def test_dense_view_is_written_and_its_neighbours_are_not(form, view, device):
    rng = seeded(form)
    calls = [
        lambda out, a, x: out.add_(a, alpha=2),
        lambda out, a, x: out.sub_(a),
        lambda out, a, x: out.mul_(a),
        lambda out, a, x: torch.add(a, out, alpha=3, out=out),
        lambda out, a, x: torch.add(x, a, out=out),
        lambda out, a, x: torch.mm(a, x, out=out),
        lambda out, a, x: torch.mm(x, a, out=out),
        lambda out, a, x: out.addmm_(a, x, beta=2),
        lambda out, a, x: out[2].addmv_(a, x[0], alpha=2),
        lambda out, a, x: torch.mv(a, x[0], out=out[:, 1]),
    ]
    for call, dtype in itertools.product(calls, [torch.float32, torch.int16, torch.complex64]):
        a = sparse_sample(rng, form, SHAPE, dtype, device=device)
        x = dense_sample(rng, SHAPE, dtype, device=device)
        whole = dense_sample(rng, (2, 12, 12), dtype, [], device)
        call(view(whole.tensor), a.tensor, x.tensor)
        call(view(whole.dense), a.dense, x.dense)
        assert_equal(whole.tensor, whole.dense)


@pytest.mark.parametrize("form", MATRIX_FORMS, ids=str)
def test_dense_destination_takes_promotion_and_broadcasting(form, device):
    rng = seeded(form)
    for first, second in itertools.product(DTYPES, DTYPES):
        out = dense_sample(rng, (2, *SHAPE), first, [], device)
        b = sparse_sample(rng, form, SHAPE, second, device=device)
        if torch.can_cast(torch.result_type(out.dense, b.dense), first):
            assert_equal(out.tensor.add_(b.tensor), out.dense.add_(b.dense))
        else:
            refuses(out.tensor, lambda out=out, b=b: out.tensor.add_(b.tensor), "can't be cast")


def test_values_may_be_a_view_of_the_dense_destination(device):
    out = torch.arange(4.0, device=device)
    out.add_(torch.sparse_coo_tensor(torch.tensor([[1, 2, 3]], device=device), out[:3], (4,)))
    assert out.tolist() == [0, 1, 3, 5]


@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
def test_what_dense_refuses_is_refused(form, device):
    a = sparse_sample(seeded(form), form, SHAPE, torch.int32, "sorted", [], device).tensor
    ones = torch.ones(SHAPE, dtype=torch.int32, device=device)
    refuses(a, lambda: a.mul_(ones.expand(2, 6, 6)), "doesn't match")
    refuses(a, lambda: a.mul_(0.5), "can't be cast")
    refuses(a, lambda: a.add_(a, alpha=0.5), "alpha must not be a floating")
    refuses(a, lambda: a.add_(ones), "dense result")
    refuses(a, lambda: torch.mm(a, ones, out=a), "dense result")
    refuses(a, lambda: torch.mm(a.float(), a.float(), out=a), "same dtype")
    expanded = ones[0].expand(SHAPE)
    refuses(expanded, lambda: expanded.add_(a), "single memory location")
    refuses(expanded, lambda: expanded.mul_(a), "single memory location")
    flat = torch.ones(37, dtype=torch.int32, device=device)
    shifted = flat[1:].view(SHAPE)
    refuses(flat, lambda: torch.add(flat[:-1].view(SHAPE), a, out=shifted), "single memory")


def diagonal(values, device="cpu"):
    pointers = torch.arange(3, device=device)
    return torch.sparse_csr_tensor(pointers, pointers[:2].clone(), values, (2, 2))


def test_compressed_destination_keeps_its_arrays(device):
    a = diagonal(torch.ones(2, device=device), device)
    other = torch.ones(2, 2, device=device).to_sparse_csr()
    a.data.add_(other)
    assert a.to_dense().tolist() == [[2, 1], [1, 2]]
    a.data.mul_(diagonal(torch.ones(2, device=device), device))
    a.data.add_(other)  # grows again, into the room that it left
    assert a.to_dense().tolist() == [[3, 1], [1, 3]]


@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
def test_scaling_in_place_shows_through_data(form, device):
    a = sparse_sample(seeded(form), form, SHAPE, torch.float32, "sorted", [], device)
    a.tensor.data.mul_(3)
    assert_equal(a.tensor, 3 * a.dense)


@pytest.mark.parametrize("form", PLAIN_FORMS[1:], ids=str)
def test_change_to_a_transposed_view_reaches_its_base(form, device):
    rng = seeded(form)
    a, b = (sparse_sample(rng, form, SHAPE, torch.float32, "sorted", [], device) for _ in "ab")
    view = a.tensor.t().add_(b.tensor)
    assert_equal(view, a.dense.t() + b.dense)
    assert_equal(a.tensor, a.dense + b.dense.t())


@pytest.mark.parametrize("part", [slice(0, 2), slice(2, 4), slice(0, 4, 2)])
def test_growing_does_not_overwrite_a_neighbour(part, device):
    shared = torch.arange(8.0, device=device)
    a = diagonal(shared[part], device)
    want = shared[part].diag() + 1
    assert_equal(a.add_(torch.ones(2, 2, device=device).to_sparse_csr()), want)
    assert shared.tolist() == list(range(8))


def test_arrays_that_cannot_take_the_result_are_refused():
    full = torch.ones(2, 2).to_sparse_csr()
    borrowed = diagonal(torch.frombuffer(bytearray(8), dtype=torch.float32))
    refuses(borrowed, lambda: borrowed.add_(full), "cannot be resized")
    expanded = diagonal(torch.ones(1).expand(2))
    refuses(expanded, lambda: expanded.mul_(2), "single memory location")
    steps = torch.arange(3)
    tangled = torch.sparse_csr_tensor(steps, steps[:2], torch.ones(2), (2, 2))
    refuses(tangled, lambda: tangled.add_(full), "single memory location")
    assert tangled.mul_(2).values().tolist() == [2, 2]  # the pattern is not written
    batch = torch.eye(2).repeat(2, 1, 1).to_sparse_csr()
    refuses(batch, lambda: batch[0].add_(full), "one matrix of a batch")


@pytest.mark.parametrize(
    ("change", "held"), [(lambda a: a.mul_(0.5), [2, 2]), (lambda a: a.clamp_(-1, 1), [1, 1])]
)
def test_held_coo_values_change_only_in_calls_that_stock_lacks(change, held, device):
    values = torch.full((2,), 2.0, device=device)
    a = torch.sparse_coo_tensor(torch.tensor([[1, 0]], device=device), values, (2,))
    assert change(a).to_dense().tolist() == [1, 1]
    assert values.tolist() == held


@pytest.mark.parametrize(
    ("change", "want"),
    [
        (lambda b, ones: b.mul_(2), [12, 6, 0]),
        (lambda b, ones: b.mul_(ones), [6, 3, 0]),
        (lambda b, ones: b.add_(b.to_sparse()), [12, 6, 0]),
        (lambda b, ones: b.add_(ones.to_sparse_csr()), [7, 4, 1]),
    ],
)
def test_a_destination_does_not_scramble_its_unsorted_sibling(change, want, device):
    a = torch.sparse_csr_tensor([0, 2], [1, 0], [1.0, 2.0], (1, 3), device=device)
    pointers = a.crow_indices().clone()
    b = torch.sparse_csr_tensor(pointers, a.col_indices(), 3 * a.values(), (1, 3))
    change(b, torch.ones(1, 3, device=device))
    assert (a.to_dense().tolist(), b.to_dense().tolist()) == ([[2, 1, 0]], [want])


def test_copy_that_pytorch_calls_a_view_leaves_its_base(device):
    a = torch.arange(1.0, 7.0, device=device).view(2, 3, 1, 1)
    base = a.to_sparse_csr()
    swapped = base.transpose(0, 1)
    assert_equal(swapped.add_(swapped), 2 * a.transpose(0, 1))
    assert_equal(base, a)


@pytest.mark.parametrize("call", [torch.neg, torch.abs, lambda a, out: torch.div(a, 2, out=out)])
def test_a_coo_destination_on_numpy_arrays_takes_more_entries(call):
    indices, values = (torch.from_numpy(x.numpy()) for x in (torch.tensor([[0]]), torch.ones(1)))
    out, dense = torch.sparse_coo_tensor(indices, values, (3,)), torch.tensor([2.0, -4.0, 6.0])
    call(dense.to_sparse(), out=out)
    assert torch.equal(out.to_dense(), call(dense, out=None))
