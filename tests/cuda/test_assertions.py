"""A primitive that does not wait reports a bad index by a device-side assertion.

On a GPU an assertion ends the CUDA context, so a few cases run there, each in a process of its own.
The shim raises from the launch and carries on, under AddressSanitizer.
"""

import subprocess
import sys

import pytest
import torch

from torchsparsefix._primitives import facts

from ..kernels.corruptions import broken, replaced
from ..kernels.samples import SAMPLES, assert_same, computed, expected
from .devices import needs_gpu, needs_shim, patterns_among, with_facts
from .emulation import ROOT

ops = torch.ops.sparsefix
t = torch.tensor


def asserted(claim=""):
    return pytest.raises(RuntimeError, match=f"device-side assert.*{claim}")


@needs_shim
@pytest.mark.parametrize("known", ["nothing", "flags"])
@pytest.mark.parametrize("name", [n for n in SAMPLES if n not in ("_gather", "_segment_sum")])
def test_a_broken_pattern_is_asserted_and_leaves_a_destination_alone(name, known):
    samples = list(SAMPLES[name](torch.float32, False))
    for _, arguments in samples[known == "flags" :: max(1, len(samples) // 5)]:
        arguments = (*arguments, False) if name == "_check" else with_facts(name, arguments, known)
        before = arguments[0].clone() if name.endswith("_add") else None
        for slot, valid in patterns_among(arguments).items():
            for offset, item in broken(*valid):
                if (item.shape, item.dtype) == (valid[offset].shape, valid[offset].dtype):
                    with asserted():
                        getattr(ops, name)(*replaced(arguments, slot + offset, item))
        assert before is None or torch.equal(arguments[0], before)


@needs_shim
@pytest.mark.parametrize("width", [0, 1, 8])
@pytest.mark.parametrize("entry", [0, 300, 999])
def test_an_index_in_a_long_row_is_asserted(width, entry):
    pointers = t([0, *[1000] * 500])
    indices = torch.zeros(1000, dtype=torch.int64).index_fill_(0, t(entry), 7)
    with asserted("out of bounds"):
        ops._spmm(pointers, indices, [500, 7], torch.ones(1000), torch.ones(7, width), False)


@needs_shim
@pytest.mark.parametrize("tail", [(3,), (), (0,)], ids=str)
@pytest.mark.parametrize("position", [4, -2])
def test_a_position_out_of_bounds_is_asserted(position, tail):
    values, positions = torch.ones(4, *tail), t([0, position, 1])
    with asserted("out of bounds"):
        ops._gather(values, positions)
    with asserted("out of bounds"):
        ops._segment_sum(values, positions, t([0, 1, 3]))


ROWS_IN_ORDER = (None, t([[0, 0, 0, 2], [2, 1, 2, 0]]), [30, 3], t([1.0, 2.0, 3.0, 4.0]))
ROWS_OUT_OF_ORDER = (None, t([[0, 2, 1], [0, 1, 2]]), [30, 3], torch.ones(3))


def products(matrix, transpose):
    dense, out = torch.ones(matrix[2][not transpose], 2), torch.ones(matrix[2][transpose], 2)
    yield "_spmm", (*matrix, dense, transpose)
    yield "_spmm_add", (out, *matrix, dense, transpose, 1.0)


@needs_shim
def test_a_product_asks_no_more_of_a_flag_than_it_relies_on():
    for name, arguments in (*products(ROWS_IN_ORDER, False), *products(ROWS_OUT_OF_ORDER, True)):
        assert_same(computed(name, (*arguments, facts.FLAGGED)), expected(name, arguments), name)


@needs_shim
def test_a_false_flag_is_asserted_where_it_is_relied_on():
    for name, arguments in products(ROWS_OUT_OF_ORDER, False):
        with asserted("rows out of order"):
            computed(name, (*arguments, facts.FLAGGED))
    for name, arguments in {
        "_sort": ROWS_IN_ORDER[:3],
        "_coalesce": ROWS_IN_ORDER,
        "_to_dense": ROWS_IN_ORDER,
        "_scatter_add": (torch.ones(30, 3), *ROWS_IN_ORDER, 1.0),
        "_locate": ROWS_IN_ORDER[:3] * 2,
    }.items():
        with asserted("unsorted or has repeats"):
            computed(name, (*arguments, facts.FLAGGED))


PRELUDE = """
import os
os.environ["TORCHSPARSEFIX_GPU_ROUTE"] = "ours"
import torch, torchsparsefix
ops, ones = torch.ops.sparsefix, lambda *shape: torch.ones(shape, device="cuda")
t = lambda data: torch.tensor(data, device="cuda")
"""

ON_A_GPU = {
    "index is out of": "ops._spmm(t([0, 1]), t([2**40]), [1, 2], ones(1), ones(2, 8), False)",
    "row pointers must rise": "ops._check(t([0, 2]), t([0]), [1, 2], False)",
    "unsorted or has repeats": f"ops._to_dense(None, t([[1, 1]]), [2], ones(2), {facts.FLAGGED})",
}


@needs_gpu
@pytest.mark.parametrize("claim", ON_A_GPU)
def test_a_gpu_prints_the_claim_that_failed(claim, gpu):
    program = f"{PRELUDE}\n{ON_A_GPU[claim]}\ntorch.cuda.synchronize()"
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert result.returncode != 0
    assert "device-side assert" in result.stderr and claim in result.stdout + result.stderr
