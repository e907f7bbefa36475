import pytest

from torchsparsefix._geometric.layers import limits


@pytest.fixture(autouse=True)
def _every_size_is_fused(monkeypatch):
    for name in ("elements", "width", "edges_per_node", "narrow_edges"):
        monkeypatch.setattr(limits, name, 0)
