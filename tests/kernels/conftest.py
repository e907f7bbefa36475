import pytest

from ..support.settings import threads


@pytest.fixture(autouse=True)
def one_thread():
    """Tests ask for threads where they need them; small tensors only wait for a busy pool."""
    with threads(1):
        yield
