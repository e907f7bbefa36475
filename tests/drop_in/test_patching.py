"""The switch, and everything around the operators that the import must leave working."""

import concurrent.futures
import os
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchsparsefix
from torchsparsefix import ops, sparse_mode
from torchsparsefix._dispatch.overrides import table

from ..support.profiling import primitives_run_by
from ..support.samples import PLAIN_FORMS, assert_equal, seeded, sparse_sample
from ..support.settings import without_fast_paths


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )


def mixed(a, x):
    return torch.sparse.mm((a + a * 2).coalesce(), x.sin()) + a.to_dense() @ x


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_plain_spellings_reach_our_kernels_only_while_patched(layout):
    a, x = torch.eye(3).to_sparse(layout=layout), torch.ones(3, 2)
    for call, whole, primitive in [
        (lambda: a + a, "_fast_add", "_merge"),
        (lambda: a * a, "_fast_mul", "_merge"),
        (lambda: a @ x, "_fast_mm", "_spmm"),
        (lambda: a.t() @ x, "_fast_mm", "_spmm"),
        (lambda: a @ a, None, "_spgemm"),
        (lambda: torch.sparse.mm(a, x), "_fast_mm", "_spmm"),
        (lambda: a.to_dense(), "_fast_to_dense", "_to_dense"),
        (lambda: torch.ones(3, 3).add_(a), "_fast_add_", "_scatter_add"),
        (torch.sparse_coo_tensor([[1, 0]], [1, 2], (2,)).coalesce, "_fast_coalesce", "_coalesce"),
    ]:
        assert whole is None or primitives_run_by(call) == {whole}
        with without_fast_paths():
            assert primitive in primitives_run_by(call)
        with torchsparsefix.unpatched():
            assert not primitives_run_by(call)
    with torchsparsefix.unpatched():
        assert "_spmm" in primitives_run_by(lambda: ops.spmm(a, x))


def test_unpatch_restores_every_dispatch_table():
    code = f"""
import torch
names = {sorted({entry.name for entry in table()})}
def tables():
    return [torch._C._dispatch_dump_table(name) for name in names]
import torch._meta_registrations
stock = tables()
import torchsparsefix as fix
assert not fix.is_patched() and tables() == stock
fix.patch(), fix.patch()
assert fix.is_patched() and all(a != b for a, b in zip(tables(), stock))
with fix.unpatched():
    assert tables() == stock
assert fix.is_patched()
fix.unpatch(), fix.unpatch()
assert not fix.is_patched() and tables() == stock
"""
    result = run_python(code, TORCHSPARSEFIX_AUTOPATCH="0")
    assert result.returncode == 0, result.stderr


def test_import_and_exit_are_silent_and_light():
    code = """
import atexit, sys, warnings
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import torch
warnings.simplefilter("error")
import torchsparsefix
assert torchsparsefix.is_patched()
assert not {"torch._dynamo", "sympy"} & set(sys.modules)
a = torch.eye(2).to_sparse().requires_grad_()
loss = torch.sparse.mm(a, torch.ones(2, 2)).sum()
atexit.register(lambda: (a + a).to_dense())
"""
    result = run_python(code)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_dense_operators_keep_their_own_kernels():
    only_sparse_code_calls = ("sparse", "coalesce", "to_dense", "spsolve")
    only_sparse_code_calls += ("::smm", "hspmm", "sspaddmm")
    only_sparse_code_calls += ("shallow_copy_type",)  # and ``a.data = b``, which is rare
    for entry in table():
        if not entry.key.startswith("Sparse"):
            assert any(word in entry.name for word in only_sparse_code_calls)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_other_dtypes_and_layouts_go_to_stock():
    a = torch.sparse_coo_tensor([[0]], torch.tensor([1j]).chalf(), (2,))
    assert (a * 2)._values().cfloat().tolist() == [2j]
    if torch.backends.mkldnn.is_available():
        assert torch.ones(2).to_mkldnn().to_dense().tolist() == [1, 1]


@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, sparse_mode])
def test_grad_modes(context, form, device):
    sample = sparse_sample(seeded(form), form, (6, 6), torch.float32, "repeated", [], device)
    a, x = sample.tensor.requires_grad_(), torch.randn(6, 2, device=device)
    with context():
        for matrix in (a, a.detach().clone()):
            out = mixed(matrix, x) + ops.spmm(matrix, x) + matrix @ x
            assert out.requires_grad == (context is sparse_mode and matrix is a)
            dense = sample.dense.to(device)
            assert_close(out, 3 * dense @ x.sin() + 3 * dense @ x)
        assert_equal(a.detach().clone().add_(a.detach()).mul_(2), 4 * sample.dense)


def test_indices_from_inference_mode_can_be_trained_on():
    with torch.inference_mode():
        edges = torch.tensor([[0, 1], [1, 0]])
    weights = torch.ones(2, requires_grad=True)
    a = torch.sparse_coo_tensor(edges, weights, (2, 2))
    torch.sparse.mm(a, torch.ones(2, 3)).sum().backward()
    assert weights.grad.tolist() == [3, 3]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    values, x = torch.randn(3, requires_grad=True), torch.randn(3, 2, requires_grad=True)

    def layer(values, x):
        a = torch.sparse_csr_tensor([0, 2, 2, 3], [2, 0, 1], values, (3, 3))
        return torch.sparse.mm(a, x).square().sum()

    checkpoint(layer, values, x, use_reentrant=reentrant).backward()
    assert_close((values.grad, x.grad), torch.autograd.grad(layer(values, x), (values, x)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_the_mode_inside(reentrant):
    weight, x = torch.eye(3).to_sparse_csr().requires_grad_(), torch.ones(3, 2, requires_grad=True)
    checkpoint(sparse_mode()(lambda x: weight @ x), x, use_reentrant=reentrant).sum().backward()
    assert weight.grad.values().tolist() == [2, 2, 2]


@pytest.mark.parametrize("function", [mixed, sparse_mode()(mixed), ops.spmm])
def test_compile_breaks_its_graph_around_sparse_calls(function):
    a, x = torch.eye(3).to_sparse_csr(), torch.randn(3, 2, requires_grad=True)

    def model(x):
        return function(a, x.cos()).tanh().sum()

    got, want = torch.compile(model, backend="aot_eager")(x), model(x)
    assert_close((got, torch.autograd.grad(got, x)), (want, torch.autograd.grad(want, x)))


def test_dense_model_compiles_whole():
    model, x = torch.nn.Linear(3, 3), torch.randn(2, 3)
    compiled = torch.compile(
        lambda x: (model(x) + x) * x @ x.t(), fullgraph=True, backend="aot_eager"
    )
    assert_close(compiled(x), (model(x) + x) * x @ x.t())


@pytest.mark.filterwarnings("ignore")
def test_torchscript():
    a, x = torch.eye(3).to_sparse(), torch.randn(3, 2)
    for module in (torch.jit.script(mixed), torch.jit.trace(mixed, (a, x), check_trace=False)):
        for _ in range(3):
            assert_close(module(a.t() * 2, x), mixed(a.t() * 2, x))
    traced = torch.jit.trace(lambda a, x: torch.ops.sparsefix.spmm(a, x), (a, x), check_trace=False)
    assert_close(traced(a * 2, x), 2 * x)
    assert torch.jit.script(plain_sum)(a.bool(), a.bool().to_sparse_csr()).dtype is torch.bool


def plain_sum(a, b):
    return a + b


def test_meta_and_fake_tensors_behave_as_in_stock():
    def outcomes():
        a, x = torch.eye(3).to_sparse(), torch.ones(3, 2)
        mode = FakeTensorMode()
        for context, move in ((mode, mode.from_tensor), (torch.no_grad(), lambda t: t.to("meta"))):
            for call in (lambda a, x: a + a, lambda a, x: a.coalesce(), torch.sparse.mm, torch.mm):
                try:
                    with context:
                        outcome = call(move(a), move(x)).shape
                except RuntimeError as error:
                    outcome = type(error)
                yield outcome

    patched = list(outcomes())
    with torchsparsefix.unpatched():
        assert patched == list(outcomes())
    assert (3, 3) in patched


def test_function_transforms():
    a, x = torch.eye(3).to_sparse() * 2, torch.ones(3, 2)
    for product in (torch.mm, torch.sparse.mm, sparse_mode()(torch.mm)):
        assert_close(torch.func.grad(lambda x, p=product: p(a, x).sum())(x), 2 * x)


def test_python_threads():
    def step(seed):
        generator = torch.Generator().manual_seed(seed)
        dense = torch.randint(3, (40, 40), generator=generator).float()
        x = torch.ones(40, 8, requires_grad=True)
        mixed(dense.to_sparse_csr(), x).sum().backward()
        return x.grad

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(step, range(40))), [step(seed) for seed in range(40)])


def boolean_square(batch):
    a = torch.ones(batch[0], batch[0], dtype=torch.bool).to_sparse_csr()
    return (a @ a).to_dense().sum().item()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start):
    loader = torch.utils.data.DataLoader(
        [2, 300],
        num_workers=1,
        collate_fn=boolean_square,
        multiprocessing_context=start,
        timeout=120,
    )
    assert list(loader) == [4, 90_000]
