"""A sparse tensor as a parameter, a buffer and a sample."""

import copy
import io
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.data._utils.collate import default_collate_fn_map

import torchsparsefix

from ...support.samples import PLAIN_FORMS, arrays, assert_equal, seeded, sparse_sample

every_form = pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
compressed_forms = pytest.mark.parametrize("form", PLAIN_FORMS[1:], ids=str)


def _sample(form, pattern="sorted"):
    return sparse_sample(seeded(form, pattern), form, (4, 6), torch.float32, pattern, [])


def _model(matrix):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(matrix.clone())
    model.register_buffer("graph", matrix.clone())
    return model


@every_form
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_model_is_equal_and_independent(form, duplicate):
    a = _sample(form, "full")
    model = _model(a.tensor)
    model.tied, model.graph.note = model.weight, ["kept"]
    twin = duplicate(model)
    for tensor in model.state_dict().values():
        arrays(tensor)[-1].zero_()
    assert_equal(twin.weight, a.dense), assert_equal(twin.graph, a.dense)
    assert type(twin.weight) is torch.nn.Parameter and twin.weight.requires_grad
    assert twin.tied is twin.weight and twin.graph.note == ["kept"]


def test_deepcopy_takes_the_gradient_and_refuses_what_is_no_leaf():
    a = torch.eye(2).to_sparse_csr().requires_grad_()
    a.to_dense().sum().backward()
    twin = copy.deepcopy(a)
    assert twin.requires_grad and twin.grad is not a.grad
    assert_equal(twin.grad, torch.eye(2))
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(a * 2)


@every_form
def test_a_module_cast_reaches_the_values(form):
    a = _sample(form)
    model = _model(a.tensor)
    weight = model.weight
    assert model.float().to("cpu").weight is weight
    for tensor in model.double().state_dict().values():
        assert arrays(tensor)[-1].dtype is torch.float64
        assert_equal(tensor, a.dense.double())


@pytest.mark.parametrize("product", [torch.mm, torch.sparse.mm])
def test_a_module_cast_keeps_the_parameter_that_an_optimizer_holds(product):
    a = _sample(PLAIN_FORMS[1], "full")
    model = _model(a.tensor)
    weight = model.tied = model.weight
    weight.note = "kept"
    product(weight, torch.ones(6, 1)).sum().backward()
    grad = weight.grad
    assert model.float().weight.grad is grad
    del grad
    model.double()
    assert model.weight is model.tied is weight and weight.note == "kept"
    assert weight.requires_grad and weight.values().dtype is torch.float64
    assert_equal(weight, a.dense.double())
    assert_equal(weight.grad, torch.ones(4, 6, dtype=torch.float64))


def test_dense_modules_are_cast_as_before_under_fake_and_lazy_tensors():
    lazy = torch.nn.LazyLinear(2).double()
    assert lazy(torch.ones(1, 3, dtype=torch.float64)).dtype is torch.float64
    with FakeTensorMode():
        x = torch.ones(2)
        x.data = torch.ones(3)
    assert x.shape == (3,)


@compressed_forms
def test_assigning_data_arrives_or_raises(form):
    a = _sample(form, "full")
    weight = torch.nn.Parameter(a.tensor)
    weight.data = weight.data.clone()
    weight.data *= 2
    try:
        weight.data = weight.data * 3
    except RuntimeError as error:
        assert "incompatible tensor type" in str(error)
        assert_equal(weight, 2 * a.dense)
    else:
        assert_equal(weight, 6 * a.dense)


def test_assigning_data_of_dense_and_coo_works_as_before():
    for old, new in [
        (torch.ones(2), torch.eye(3)),
        (torch.ones(2).to_sparse(), torch.eye(3).to_sparse()),
    ]:
        old.data = new
        assert_equal(old, torch.eye(3))


@every_form
@pytest.mark.parametrize("saved", PLAIN_FORMS[:2], ids=str)
def test_a_checkpoint_loads_whatever_its_layout_and_count(form, saved):
    source, file = _sample(saved), io.BytesIO()
    torch.save(_model(source.tensor).state_dict(), file)
    starts = [_sample(form, pattern).tensor for pattern in ("empty", "single", "full")]
    for start in (*starts, torch.ones(4, 6, dtype=torch.float64)):
        model = _model(start)
        weight = model.weight
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert model.weight is weight and weight.layout is start.layout
        for tensor in (weight, model.graph):
            assert_equal(tensor, source.dense.to(start.dtype))


def test_a_dense_tensor_is_not_copied_into_a_sparse_one():
    with pytest.raises(RuntimeError, match=r"to_sparse\(\)"):
        torch.eye(2).to_sparse_csr().copy_(torch.eye(2))


@every_form
def test_a_loader_batches_rows_and_matrices(form):
    a, b = _sample(form), _sample(form, "single")
    loader = DataLoader(TensorDataset(a.tensor, torch.arange(4)), batch_size=3)
    for rows, numbers in loader:
        assert rows.is_sparse
        assert_equal(rows, a.dense[numbers])
    (batch,) = DataLoader([{"graph": a.tensor}, {"graph": b.tensor}], batch_size=2)
    assert batch["graph"].layout is form.layout
    assert_equal(batch["graph"], torch.stack([a.dense, b.dense]))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_process_batches_rows():
    a = _sample(PLAIN_FORMS[1])
    ((rows,),) = DataLoader(TensorDataset(a.tensor), batch_size=4, num_workers=1, timeout=60)
    assert_equal(rows, a.dense)


def test_unpatch_puts_back_the_very_same_functions():
    def current():
        owners = torch.Tensor, torch.nn.Parameter
        copiers = (vars(x)["__deepcopy__"] for x in owners)
        return *copiers, torch.nn.Module._apply, default_collate_fn_map[torch.Tensor]

    originals = tuple(function.__wrapped__ for function in current())
    with torchsparsefix.unpatched():
        assert current() == originals
        assert not any(hasattr(function, "__wrapped__") for function in current())
    assert tuple(function.__wrapped__ for function in current()) == originals
