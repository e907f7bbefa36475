"""The primitives' schemas, fakes and gradients, by PyTorch's own checker."""

import pytest
import torch

from torchsparsefix._primitives.schemas import SCHEMAS


def samples(device):
    def index(data):
        return torch.tensor(data, device=device)

    def floats(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    rows = index([0, 2, 2, 3]), index([0, 2, 1]), [3, 3]
    coords = None, index([[2, 0, 2], [1, 0, 1]]), [3, 3]
    either = [rows, coords]
    return {
        "_sort": either,
        "_coalesce": [(*pattern, floats(3, 2)) for pattern in either],
        "_transpose": [rows],
        "_locate": [(*rows, *rows)],
        "_gather": [(floats(3, 2), index([2, -1, 2]))],
        "_segment_sum": [(floats(3, 2), index([2, 0, 1]), index([0, 2, 3]))],
        "_merge": [
            (*pattern, floats(3), *pattern, floats(3), pattern is rows) for pattern in either
        ],
        "_to_dense": [(*pattern, floats(3, 2)) for pattern in either],
        "_scatter_add": [(floats(3, 3).detach(), *coords, floats(3).detach(), 2.0)],
        "_spmm": [(*pattern, floats(3), floats(3, 4), pattern is rows) for pattern in either],
        "_spmm_add": [
            (
                floats(3, 4).detach(),
                *pattern,
                floats(3).detach(),
                floats(3, 4).detach(),
                pattern is rows,
                2.0,
            )
            for pattern in either
        ],
        "_spmm_extreme": [(*rows, floats(3), floats(3, 4), True, False)],
        "_sddmm": [(*pattern, floats(3, 4), floats(3, 4)) for pattern in either],
        "_spgemm": [(*rows, floats(3), *rows, floats(3))],
        "_sparse_dot": [(*rows, *rows, floats(3), *rows, floats(3))],
    }


# `_check` and `_copy` return what they find in the data, so they have no fakes.
@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", [name for name in SCHEMAS if name not in ("_check", "_copy")])
def test_primitive_passes_opcheck(name, device):
    for arguments in samples(device)[name]:
        results = torch.library.opcheck(getattr(torch.ops.sparsefix, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}
