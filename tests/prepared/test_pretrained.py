"""The way back to a checkpoint that other code can load."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from torchsparsefix.nn import SparseLinear, densify, sparsify


def tuned_sparsely(model, run):
    """Prune `model`, train it for a step with sparse layers, and return its output then."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            prune.random_unstructured(layer, "weight", 0.9)
    layers = [x for x in sparsify(model).modules() if isinstance(x, SparseLinear)]
    before = layers[0].values.clone()
    run(model)[..., 0].square().mean().backward()
    torch.optim.Adam(model.parameters(), lr=1e-3).step()
    assert not torch.equal(layers[0].values, before)
    return run(model)


def test_a_densified_checkpoint_loads_into_the_original_class():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0), torch.randn(3, 2, 8)
    fresh = copy.deepcopy(model)
    want = tuned_sparsely(model, lambda model: model(x))
    fresh.load_state_dict(densify(model).state_dict())
    assert_close(fresh(x), want)


@pytest.mark.sweep
def test_a_pretrained_model_survives_save_pretrained(tmp_path):
    """This needs the extra `pretrained`, and downloads 90 MB."""
    loader = pytest.importorskip("transformers").AutoModel
    try:
        model = loader.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    ids = torch.tensor([[101, 20288, 9014, 2024, 2235, 102]])
    want = tuned_sparsely(model, lambda model: model(ids).last_hidden_state)
    densify(model).save_pretrained(tmp_path)
    loaded, report = loader.from_pretrained(tmp_path, output_loading_info=True)
    assert not (report["missing_keys"] or report["unexpected_keys"])
    assert_close(loaded(ids).last_hidden_state, want, rtol=1e-4, atol=1e-4)
    assert sum(isinstance(x, SparseLinear) for x in sparsify(loaded).modules()) == 37
