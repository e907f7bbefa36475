"""Whatever a user's layer does with its messages, accelerating it changes no result."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from torchsparsefix.geometric import accelerate

from ..support.profiling import primitives_run_by
from .common import EDGES, NODES, WIDTH, assert_unchanged, edges, forms_messages, leaf, results
from .custom import Layer, program

pytestmark = pytest.mark.filterwarnings("ignore")
geometric = pytest.importorskip("torch_geometric")


def by_head(rows):
    return rows.view(-1, 2, WIDTH // 2)


FUSED = {
    "row": lambda i, j, w: j,
    "target's row": lambda i, j, w: w * i,
    "numbers": lambda i, j, w: -(2 * j / 3),
    "divided": lambda i, j, w: j / w,
    "two factors": lambda i, j, w: w.exp() * j * w,
    "heads": lambda i, j, w: (by_head(j) * torch.cat([w, w.sin()], 1)[..., None]).flatten(1),
    "dot product": lambda i, j, w: j * (i * j).sum(-1, keepdim=True),
    "mean by head": lambda i, j, w: by_head(i * w * j).mean(-1),
    "shapes": lambda i, j, w: j.contiguous().double() * j.new_ones(j.size(0), 1) / j.shape[-1],
}


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        if in_place:
            ctx.mark_dirty(x)
        return x.mul_(2) if in_place else x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


def written_through_a_view(i, j, w):
    view, before = by_head(j), j * 2
    view[:, 0] = 1
    return j + before


def written_and_then_hidden(i, j, w):
    j.mul_(w)
    j[::2] = 0
    return Doubling.apply(j, False)


def first_used_without_gradients(i, j, w):
    with torch.no_grad():
        scale = (j * w).abs().max()
    return j / scale


def with_a_hook(i, j, w):
    j.register_hook(lambda grad: grad * 3)
    return j * w


def with_a_hook_and_a_custom_function(i, j, w):
    scaled = j * w
    j.register_hook(lambda grad: grad * 3)
    return Doubling.apply(j, False) + Doubling.apply(scaled, False)


FORMED = {
    "difference": lambda i, j, w: (j - i).relu(),
    "product of the ends": lambda i, j, w: i * j,
    "by feature": lambda i, j, w: j * torch.arange(WIDTH),
    "joined": lambda i, j, w: torch.cat([i, j * w], 1),
    "sum of a row": lambda i, j, w: j.sum(1, keepdim=True),
    "sum over edges": lambda i, j, w: j * (i * j).sum(0),
    "floor division": lambda i, j, w: j.div(w, rounding_mode="floor"),
    "dropout": lambda i, j, w: F.dropout(j * w),
    "in place": lambda i, j, w: j.mul_(2).relu_(),
    "in place, by operator": lambda i, j, w: j.__imul__(3),
    "view": written_through_a_view,
    "no_grad": first_used_without_gradients,
    "hook": with_a_hook,
    "hook and custom function": with_a_hook_and_a_custom_function,
    "new of a size": lambda i, j, w: j.new(j.size()).fill_(2) * j * w,
    "detached in place": lambda i, j, w: (i * j).sum(1, keepdim=True).detach_() * j * w,
    "custom function": lambda i, j, w: Doubling.apply(j * w, False),
    "custom function in place": lambda i, j, w: Doubling.apply(j, True) * w,
    "custom function after a write": written_and_then_hidden,
    "checkpoint": lambda i, j, w: checkpoint(torch.sin, j * w, use_reentrant=False),
    "checkpoint of a product": lambda i, j, w: checkpoint(torch.mul, j, w, use_reentrant=False),
    "hook in a checkpoint": lambda *args: checkpoint(with_a_hook, *args, use_reentrant=False),
    "NumPy": lambda i, j, w: w * torch.from_numpy(j.detach().numpy()),
    "copies": lambda i, j, w: w * pickle.loads(pickle.dumps(copy.deepcopy(j.detach()))),
}


@pytest.mark.sampled(16)
@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("name", FUSED)
def test_products_of_rows_and_factors_are_fused(name, aggr):
    call, inputs = program(Layer(FUSED[name], aggr))
    assert_unchanged(call, inputs)
    assert not forms_messages(call, inputs)


@pytest.mark.parametrize("name", FORMED)
def test_any_other_message_is_unchanged(name):
    assert_unchanged(*program(Layer(FORMED[name])))


@pytest.mark.parametrize("aggr", ["max", "min"])
@pytest.mark.parametrize("special", [0, torch.inf, -torch.inf, torch.nan])
def test_ties_and_special_values_share_gradients_as_before(aggr, special):
    x = torch.randint(-1, 2, (NODES, WIDTH)).double()
    x[2, ::2] = special
    assert_unchanged(*program(Layer(FUSED["row"], aggr), x.requires_grad_()))


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "prod", "index_add"])
@pytest.mark.parametrize("include_self", [False, True])
def test_a_layer_may_scatter_into_a_tensor_of_its_own(reduce, include_self):
    start = leaf(NODES, WIDTH)

    def aggregate(inputs, index, **others):
        if reduce == "index_add":
            return start.index_add(0, index, inputs)
        index = index[:, None].expand_as(inputs)
        return start.scatter_reduce(0, index, inputs, reduce, include_self=include_self)

    layer = Layer()
    layer.aggregate = lambda *args, **options: aggregate(*args, **options)
    call, inputs = program(layer)
    assert_unchanged(call, [*inputs, start])


def test_batched_and_bipartite_rows_are_fused():
    x, y, w = leaf(3, NODES, WIDTH), leaf(3, NODES + 4, WIDTH), leaf(EDGES, 1)
    call = lambda: Layer(aggr="max")((x, y), edges(), w)  # noqa: E731
    assert_unchanged(call, [x, y, w])
    assert not forms_messages(call, [x, y, w])


def test_a_layer_without_a_generated_module_is_fused_for_a_sparse_matrix():
    class Custom(Layer):
        def propagate(self, *args, **options):
            return geometric.nn.MessagePassing.propagate(self, *args, **options)

    x, layer = leaf(NODES, WIDTH), Custom()
    matrix = torch.sparse_coo_tensor(edges(), torch.ones(EDGES), (NODES, NODES))
    matrix = (matrix + torch.eye(NODES).to_sparse()).to_sparse_csr()
    assert_unchanged(lambda: layer(x, matrix, 2.0), [x])
    assert not forms_messages(lambda: layer(x, matrix, 2.0), [x])


@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_second_gradients_are_unchanged(aggr):
    call, inputs = program(Layer(FUSED["dot product"], aggr))
    first = lambda: torch.autograd.grad(call().square().sum(), inputs[0], create_graph=True)  # noqa: E731
    assert_unchanged(first, inputs)


@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_narrower_dtypes_are_kept_under_autocast_too(dtype, aggr):
    call, inputs = program(Layer(aggr=aggr), leaf(NODES, WIDTH, dtype=dtype))
    tolerance = 30 * torch.finfo(dtype).eps
    assert_unchanged(call, inputs, rtol=tolerance, atol=tolerance)
    with torch.autocast("cpu"):
        assert_unchanged(call, inputs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_checkpoints_around_and_inside_a_layer_work(is_inside, is_reentrant):
    def saved(function):
        return lambda *args: checkpoint(function, *args, use_reentrant=is_reentrant)

    def gradient():
        x.grad = None
        layer(x, edges(), w).square().sum().backward()
        return x.grad

    message, x, w = FUSED["dot product"], leaf(NODES, WIDTH), leaf(EDGES, 1)
    layer = Layer(saved(message)) if is_inside else saved(Layer(message))
    expected = gradient()
    with accelerate():
        assert_close(gradient(), expected)


def test_writes_to_the_rows_edges_and_factors_after_the_gather_do_not_reach_the_messages():
    def call():
        def message(i, j, w):
            out = j * factor
            x.zero_(), index[0].zero_(), factor.zero_()
            return out * w

        x, index, factor = rows.clone(), edges(), torch.rand(EDGES, 1).double()
        return Layer(message)(x, index, w)

    rows, w = torch.randn(NODES, WIDTH).double(), leaf(EDGES, 1)
    assert_unchanged(call, [w])


def test_edges_that_change_between_calls_are_read_again():
    layer, x, index = Layer(), torch.randn(NODES, WIDTH), edges()
    with accelerate():
        layer(x, index, 1.0)
        index.numpy()[0] = 3
        found = layer(x, index, 1.0)
    assert_close(found, layer(x, index, 1.0))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("message", [FUSED["heads"], FORMED["in place"]])
def test_inference_is_unchanged(mode, message):
    call, _ = program(Layer(message))
    with mode():
        expected = call()
        with accelerate():
            found = call()
    assert type(found) is torch.Tensor and not found.requires_grad
    assert_close(found, expected)


@pytest.mark.parametrize(
    "ask",
    [
        lambda out, j: j.retain_grad(),
        lambda out, j: j.register_hook(print),
        lambda out, j: torch.autograd.grad(out.sum(), [j], allow_unused=True),
        lambda out, j: out.sum().backward(inputs=[j]),
    ],
)
@pytest.mark.parametrize("use", [torch.mul, lambda j, w: Doubling.apply(j * w, False)])
def test_asking_too_late_for_the_gradient_of_fused_messages_raises(ask, use):
    kept = []
    with accelerate():
        out = program(Layer(lambda i, j, w: kept.append(j) or use(j, w)))[0]()
    with pytest.raises(RuntimeError, match=r"call retain_grad\(\) on them inside message"):
        ask(out, kept[0])


@pytest.mark.parametrize("holder", [lambda x: x, lambda x: [x], lambda x: {"rows": x}])
@pytest.mark.parametrize("name", ["two factors", "dot product"])
def test_messages_that_the_layer_stores_give_their_gradient_later(name, holder):
    def message(i, j, w):
        layer.stored = holder(j)
        return FUSED[name](i, j, w)

    layer = Layer(message)
    call, _ = program(layer)

    def gradient():
        return torch.autograd.grad(call().square().sum(), tree_leaves(layer.stored))

    expected = gradient()
    with accelerate():
        assert_close(gradient(), expected)


@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_a_batch_of_gradients_is_unchanged(aggr):
    def message(i, j, w):
        return j * geometric.utils.softmax((i * j).sum(-1, keepdim=True), edges()[1])

    call, (x, _) = program(Layer(message, aggr))
    batch = torch.randn(3, NODES, WIDTH).double()

    def gradients():
        grad = functools.partial(torch.autograd.grad, call(), x, retain_graph=True)
        return grad(batch, is_grads_batched=True), torch.vmap(grad)(batch)

    expected = gradients()
    with accelerate():
        assert_close(gradients(), expected)


@pytest.mark.parametrize("tail", [(), (1,), (2,), (3,), (2, 2), (8,), (16,)], ids=str)
@pytest.mark.parametrize("nodes", [None, NODES])
def test_the_softmax_over_edges_is_unchanged_to_second_order(tail, nodes):
    def call():
        out = geometric.utils.softmax(scores, edges()[1], num_nodes=nodes).mul_(2)
        return out, torch.autograd.grad(out.square().sum(), scores, create_graph=True)

    scores = torch.randn(EDGES, *tail).double() * 3
    scores[:4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e4]).view(4, *[1] * len(tail))
    assert_unchanged(call, [scores.requires_grad_()])
    with accelerate():
        assert ("_narrow_reduce" in primitives_run_by(call)) == (tail != (16,))


USES = {
    "saved": lambda x: pickle.loads(pickle.dumps(x)),
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float32),
    "tensor": torch.tensor,
    "list": lambda x: torch.tensor(x.tolist()),
    "data": lambda x: (x.data.mul_(2), x)[1] * 1,
    "values": lambda x: torch.sparse_coo_tensor(edges(), x).to_dense(),
}


@pytest.mark.parametrize("use", USES)
def test_messages_that_leave_their_layer_act_as_tensors(use):
    x, w, kept = leaf(NODES, WIDTH), leaf(EDGES, 1), []
    layer = Layer(lambda i, j, w: kept.append(j * w) or i)

    def call():
        return layer(x, edges(), w), USES[use](kept.pop())

    assert_unchanged(call, [x, w])


def test_narrow_rows_are_gathered_at_once_and_may_be_written_to():
    layer = Layer(lambda i, j, w: j.mul_(w) * i)
    assert_unchanged(*program(layer, leaf(NODES, 1)))


def test_a_write_through_a_view_that_a_custom_function_would_miss_raises():
    def message(i, j, w):
        j[0].mul_(2)
        return Doubling.apply(j, False)

    with accelerate(), pytest.raises(RuntimeError, match=r"pass `messages.clone\(\)`"):
        program(Layer(message))[0]()


def test_messages_are_freed_without_the_garbage_collector():
    seen = []
    layer = Layer(lambda i, j, w: seen.append(weakref.ref(j)) or by_head(j * w).flatten(1).sin())
    gc.disable()
    try:
        with accelerate():
            results(*program(layer))
        assert seen[0]() is None
    finally:
        gc.enable()


def test_assigning_messages_as_data_raises_and_does_not_crash():
    def message(i, j, w):
        torch.empty(0).data = j
        return j

    with accelerate(), pytest.raises(RuntimeError, match="incompatible tensor type"):
        program(Layer(message))[0]()
