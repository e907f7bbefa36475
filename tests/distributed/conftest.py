import pytest
import torch.distributed as dist

from .ranks import Ranks


@pytest.fixture(scope="session")
def _groups(tmp_path_factory):
    if not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("this build of torch has no gloo")
    groups = {size: Ranks(size, lambda: tmp_path_factory.mktemp("ranks")) for size in (2, 3)}
    yield groups
    for group in groups.values():
        group.stop()


@pytest.fixture(params=[2, 3], ids="{} ranks".format)
def ranks(request, _groups):
    return _groups[request.param]
