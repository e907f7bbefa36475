"""`torchsparsefix.optim` against torch.optim, which is also the oracle for the touched rows."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchsparsefix
from torchsparsefix import optim

from ..support.profiling import primitives_run_by
from ..support.settings import threads, without_fast_paths

ROWS, STEPS = 30, 8
ADAM = [
    {},
    {"weight_decay": 0.1, "betas": (0.5, 0.6), "eps": 0.01},
    {"amsgrad": True, "betas": (0.9, 0.3), "maximize": True, "weight_decay": 0.1},
    {"lr": torch.tensor(0.125), "fused": True},
]
OPTIONS = {
    "SGD": [
        {},
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "foreach": True},
        {"momentum": 0.8, "nesterov": True, "maximize": True, "weight_decay": 0.1},
    ],
    "Adagrad": [
        {},
        {"lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01},
        {"maximize": True, "weight_decay": 0.1, "fused": True},
    ],
    "Adam": [*ADAM, {"weight_decay": 0.1, "decoupled_weight_decay": True}],
    "AdamW": ADAM,
}
every_option = pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param(name, {"lr": 0.1} | options, id=f"{name}-{'-'.join(options)}")
        for name, listed in OPTIONS.items()
        for options in listed
    ],
)
every_class = pytest.mark.parametrize("name", OPTIONS)
FULL = {name: {"lr": 0.1} | listed[1] for name, listed in OPTIONS.items()}


def gradient(like, count=12, sparse_dim=1):
    """With repeated rows."""
    indices = torch.stack([torch.randint(size, (count,)) for size in like.shape[:sparse_dim]])
    values = torch.randn(count, *like.shape[sparse_dim:], dtype=like.dtype)
    return torch.sparse_coo_tensor(indices, values, like.shape)


def touched_by(grad):
    grad = grad.to_sparse_coo().coalesce()
    ones = torch.ones_like(grad.values(), dtype=torch.float32)
    return torch.sparse_coo_tensor(grad.indices(), ones, grad.shape).to_dense() > 0


class Oracle:
    """Takes torch.optim's dense step, and then puts back everything that was not touched."""

    def __init__(self, name, options, weights):
        self.weights = nn.Parameter(weights.detach().clone())
        self.optimizer = getattr(torch.optim, name)([self.weights], **options)
        self.epsilon, self.count = self.optimizer.defaults.get("eps"), 0

    @torch.no_grad()
    def step(self, grad):
        self.count += 1
        group, state = self.optimizer.param_groups[0], self.optimizer.state[self.weights]
        if "betas" in group:  # SparseAdam adds it before the correction of the bias
            group["eps"] = self.epsilon / (1 - group["betas"][1] ** self.count) ** 0.5
        old = copy.deepcopy(state | {"weights": self.weights.data})
        self.weights.grad = grad.to_dense().to(self.weights.dtype)
        self.optimizer.step()
        for name, new in (state | {"weights": self.weights}).items():
            if name != "step":
                new.copy_(new.where(touched_by(grad), old.get(name, 0)))


def assert_follows_the_oracle(name, options, weights, gradients):
    oracle, weights = Oracle(name, options, weights), nn.Parameter(weights)
    ours = getattr(optim, name)([weights], **options)
    for grad in gradients:
        weights.grad = grad
        before = grad.to_dense()
        ours.step(), oracle.step(grad)
        assert torch.equal(weights.grad.to_dense(), before)
    assert_close(weights, oracle.weights)
    assert_close(dict(ours.state[weights]), dict(oracle.optimizer.state[oracle.weights]))


@pytest.mark.sampled(20)
@every_option
@pytest.mark.parametrize("route", [contextlib.nullcontext, without_fast_paths])
def test_a_sparse_gradient_updates_the_rows_that_it_touches(name, options, route):
    weights = torch.randn(ROWS, 5, dtype=torch.float64)
    with route():
        assert_follows_the_oracle(name, options, weights, [gradient(weights) for _ in range(STEPS)])


TABLES = {
    "vector": lambda: (torch.randn(ROWS), 12, 1),
    "wide": lambda: (torch.randn(ROWS, 2, 150), 12, 1),
    "by element": lambda: (torch.randn(ROWS, 3), 40, 2),
    "many ids": lambda: (torch.randn(3000, 17).double(), 5000, 1),
    "no ids": lambda: (torch.randn(ROWS, 3), 0, 1),
    "transposed": lambda: (torch.randn(3, ROWS).T, 12, 1),
    "complex": lambda: (torch.randn(ROWS, 3, dtype=torch.cdouble), 12, 1),
}


@pytest.mark.sampled(10)
@every_class
@pytest.mark.parametrize("kind", TABLES)
def test_tables_of_every_shape_and_dtype_follow_the_oracle(name, kind):
    weights, *how = TABLES[kind]()
    with threads(2):
        gradients = [gradient(weights, *how) for _ in range(3)]
        assert_follows_the_oracle(name, FULL[name], weights, gradients)


@every_option
def test_dense_gradients_get_the_update_of_torch_optim_beside_sparse_ones(name, options):
    ours, theirs, table = (nn.Parameter(torch.ones(ROWS, 3)) for _ in range(3))
    optimizers = (
        getattr(optim, name)([table, ours], **options),
        getattr(torch.optim, name)([theirs], **options),
    )
    for _ in range(STEPS):
        table.grad, ours.grad = gradient(table), torch.randn(ROWS, 3)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(ours, theirs)
    assert_close(optimizers[0].state[ours], optimizers[1].state[theirs], rtol=0, atol=0)


def test_adagrad_starts_with_the_state_that_torch_optim_makes():
    shapes = (ROWS, 3), (0, 3), (3, 0), (3,), ()
    parameters = [nn.Parameter(torch.ones(shape)) for shape in shapes]
    ours, theirs = (x.Adagrad(parameters, **FULL["Adagrad"]) for x in (optim, torch.optim))
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@every_class
def test_a_tied_table_in_two_groups_is_refused(name):
    table = nn.Parameter(torch.ones(ROWS, 3))
    with pytest.raises(ValueError, match="more than one parameter group"):
        getattr(optim, name)([{"params": [table]}, {"params": [table]}])


def train(optimizer, steps, is_sparse=True):
    (weights,) = optimizer.param_groups[0]["params"]
    for step in steps:
        torch.manual_seed(step)
        weights.grad = gradient(weights) if is_sparse else gradient(weights).to_dense()
        optimizer.step()
    return weights


def resumed(optimizer, kind):
    """An optimizer of that class on a copy of the weights, with the state from a file."""
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    other = kind(copy.deepcopy(optimizer.param_groups[0]["params"]))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return other


@every_class
def test_a_state_dict_loads_in_both_directions(name):
    classes = getattr(optim, name), getattr(torch.optim, name)
    for source, target in (classes, classes[::-1]):
        first = source([nn.Parameter(torch.ones(ROWS, 3))], **FULL[name])
        train(first, range(3), is_sparse=source is classes[0])
        second = resumed(first, target)
        assert torch.equal(train(first, range(3), False), train(second, range(3), False))


@pytest.mark.parametrize(
    ("name", "theirs"), [("Adam", "SparseAdam"), ("Adagrad", "Adagrad"), ("SGD", "SGD")]
)
def test_a_run_of_torch_optim_on_sparse_gradients_goes_on_unchanged(name, theirs):
    first = getattr(torch.optim, theirs)([nn.Parameter(torch.ones(ROWS, 3))], lr=0.1)
    train(first, range(3))
    second = resumed(first, getattr(optim, name))
    assert_close(train(second, range(3, 9)), train(first, range(3, 9)))


@every_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_resuming_and_copying_change_nothing(name, dtype):
    first = getattr(optim, name)([nn.Parameter(torch.ones(ROWS, 3, dtype=dtype))], **FULL[name])
    train(first, range(3))
    others = resumed(first, type(first)), copy.deepcopy(first)
    for is_sparse in (True, False):
        expected = train(first, range(3), is_sparse)
        assert all(torch.equal(train(other, range(3), is_sparse), expected) for other in others)


@pytest.mark.parametrize("name", ["Adagrad", "Adam"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_precision_table_survives_gradients_whose_squares_underflow(name, dtype):
    weights = nn.Parameter(torch.ones(2, 3, dtype=dtype))
    weights.grad = torch.sparse_coo_tensor([[1]], torch.full((1, 3), 1e-4, dtype=dtype), (2, 3))
    getattr(optim, name)([weights], lr=0.25).step()
    assert_close(weights[:, 0].float(), torch.tensor([1, 0.75]), atol=0.005, rtol=0)


def recommender():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(ROWS, 4, sparse=True), nn.Linear(4, 1))


@pytest.mark.sampled(4)
@every_class
@pytest.mark.parametrize("fused", [False, True])
def test_a_loop_with_groups_a_scheduler_scaling_clipping_and_accumulation(name, fused):
    """With every row in each step, the sparse model must equal the dense one."""
    models = recommender(), recommender()
    models[1][0].sparse = False
    for model, module in zip(models, (optim, torch.optim), strict=True):
        groups = [{"params": model[0].parameters(), "weight_decay": 0.1}]
        groups.append({"params": model[1].parameters(), "lr": 0.01})
        tiny = {} if name == "SGD" else {"eps": 1e-20}  # SparseAdam adds it elsewhere
        optimizer = getattr(module, name)(groups, lr=0.1, fused=fused, **tiny)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        for step in range(6):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            for ids in torch.arange(2 * ROWS).remainder(ROWS).chunk(3):
                loss = model(ids).square().sum() * (torch.inf if step == 3 else 1)
                scaler.scale(loss).backward()
            if step < 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer), scaler.update(), scheduler.step()
    assert_close(*(list(model.parameters()) for model in models), rtol=1e-4, atol=1e-4)


@every_class
def test_the_closure_and_the_hooks_run_once(name):
    model, calls = recommender(), []
    getattr(torch.optim, name)(model.parameters())  # which wraps that class's `step`
    optimizer = getattr(optim, name)(model.parameters())
    optimizer.register_step_pre_hook(lambda *args: calls.append("before"))
    optimizer.register_step_post_hook(lambda *args: calls.append("after"))

    def closure():
        model(torch.tensor([1])).sum().backward()
        calls.append("closure")
        return 7

    assert optimizer.step(closure) == 7 and calls == ["before", "closure", "after"]


@pytest.mark.parametrize("index", [-1, ROWS])
@pytest.mark.parametrize("count", [1, 3])
@every_class
def test_a_bad_index_raises_before_anything_changes(name, index, count):
    parameters = [nn.Parameter(torch.ones(ROWS, 2)) for _ in range(count)]
    for p, make in zip(parameters[:-1], (torch.ones_like, gradient), strict=False):
        p.grad = make(p)
    parameters[-1].grad = torch.sparse_coo_tensor([[0, index]], torch.ones(2, 2), (ROWS, 2))
    optimizer = getattr(optim, name)(parameters, **FULL[name])
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(RuntimeError, match=f"a sparse gradient is invalid: .*{index}"):
        optimizer.step()
    assert all((p == 1).all() for p in parameters)
    assert_close(optimizer.state_dict()["state"], before)


@pytest.mark.parametrize("option", ["capturable", "differentiable"])
def test_an_option_that_needs_dense_gradients_is_refused_by_name(option):
    optimizer = optim.AdamW([nn.Parameter(torch.ones(ROWS, 2))], **{option: True})
    with pytest.raises(RuntimeError, match=f"AdamW does not support {option}=True"):
        train(optimizer, [0])


def test_a_step_is_one_native_pass_and_autograd_sees_its_write():
    weights = nn.Parameter(torch.ones(ROWS, 2))
    loss, optimizer = weights.square().sum(), optim.AdamW([weights])
    assert "_update_rows" in primitives_run_by(lambda: train(optimizer, [0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


LAYOUTS = {
    "COO": torch.Tensor.to_sparse,
    "CSR": torch.Tensor.to_sparse_csr,
    "CSC": torch.Tensor.to_sparse_csc,
    "BSR": lambda x: x.to_sparse_bsr((2, 2)),
    "prepared": lambda x: torchsparsefix.prepare(x.to_sparse()),
    "prepared transpose": lambda x: torchsparsefix.prepare(x.T.to_sparse()).t(),
    "prepared transpose of blocks": lambda x: torchsparsefix.prepare(x.T.to_sparse_bsr((2, 2))).t(),
}


@pytest.mark.sampled(10)
@every_class
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("multiply", [torchsparsefix.ops.spmm, lambda a, x: a.to_dense() @ x])
def test_a_sparse_parameter_is_trained_at_its_stored_entries(name, layout, multiply):
    mask = torch.tensor([[1.0, 0, 1], [0, 1, 0]]).kron(torch.ones(2, 2))
    dense = nn.Parameter(torch.randn(4, 6) * mask)
    sparse = nn.Parameter(LAYOUTS[layout](dense.detach()))
    ours, theirs = (
        getattr(optim, name)([sparse], **FULL[name]),
        getattr(torch.optim, name)([dense], **FULL[name]),
    )
    for step in range(4):
        x = torch.randn(6, 3)
        ours.zero_grad(), theirs.zero_grad()
        multiply(sparse, x).sin().sum().backward()
        (dense * mask @ x).sin().sum().backward()
        ours.step(), theirs.step()
        if step == 1:
            ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    assert_close(sparse.detach().to_dense(), dense.detach())


def test_a_step_reaches_a_transposed_prepared_parameter():
    weight = nn.Parameter(torchsparsefix.prepare(torch.ones(2, 3).triu().to_sparse()).t())
    (weight @ torch.tensor([1.0, 2])).sum().backward()
    optim.SGD([weight], lr=0.25).step()
    assert weight.detach().to_dense().tolist() == [[0.75, 0], [0.75, 0.5], [0.75, 0.5]]


def test_a_sparse_parameter_takes_a_dense_gradient_at_its_entries():
    sparse = nn.Parameter(torch.eye(3).to_sparse())
    (sparse @ torch.ones(3, 1)).sum().backward()
    optim.SGD([sparse], lr=0.25).step()
    assert torch.equal(sparse.detach().to_dense(), 0.75 * torch.eye(3))


def test_a_sparse_parameter_with_repeats_is_refused():
    sparse = nn.Parameter(torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,)))
    sparse.grad = sparse.detach().clone()
    with pytest.raises(RuntimeError, match="stores a position twice"):
        optim.SGD([sparse]).step()
