"""Tiny cases worked out by hand, for the reference and for the registered kernels alike."""

import pytest
import torch

from torchsparsefix._primitives.facts import CANONICAL, DISORDERED, VALID

from .samples import computed, expected, mapped

t = torch.tensor
NAN = float("nan")

# [[1, 0, 2],      [[0, 0, 10],
#  [0, 0, 0],       [20, 0, 0],
#  [0, 3, 0]]       [0, 0, 30]]
A = (t([0, 2, 2, 3]), t([0, 2, 1]), [3, 3], t([1.0, 2.0, 3.0]))
B = (t([0, 1, 2, 3]), t([2, 0, 2]), [3, 3], t([10.0, 20.0, 30.0]))
# A again, out of order and with its 2 split in two.
MESSY = (None, t([[2, 0, 0, 0], [1, 2, 0, 2]]), [3, 3], t([3.0, 0.5, 1.0, 1.5]))
X = t([[1.0, -1.0], [2.0, 5.0], [3.0, 4.0]])

CASES = {
    "a sorted pattern is canonical": ("_check", A[:3], [CANONICAL]),
    "a repeat is not canonical": ("_check", (t([0, 2]), t([1, 1]), [1, 2]), [VALID | DISORDERED]),
    "a new row may start lower": ("_check", (t([0, 1, 1, 2]), t([1, 0]), [3, 2]), [CANONICAL]),
    "a copy is valid": ("_copy", A[:3], [[0, 2, 2, 3], [0, 2, 1], VALID]),
    "a copy keeps the order": ("_copy", MESSY[:3], [[], [[2, 0, 0, 0], [1, 2, 0, 2]], VALID]),
    "coalescing sorts and sums": ("_coalesce", MESSY, [[1, 2, 3], [], [[0, 0, 2], [0, 2, 1]]]),
    "coalescing keeps rows apart": (
        "_coalesce",
        (t([0, 3, 3, 4]), t([1, 0, 1, 1]), [3, 2], t([1.0, 2.0, 4.0, 8.0])),
        [[2, 5, 8], [0, 2, 2, 3], [0, 1, 1]],
    ),
    "sorting is stable": (
        "_sort",
        MESSY[:3],
        [[], [[0, 0, 2], [0, 2, 1]], [2, 1, 3, 0], [0, 1, 3, 4]],
    ),
    "a run ends with its row": (
        "_sort",
        (t([0, 3, 4]), t([1, 0, 1, 1]), [2, 2]),
        [[0, 2, 3], [0, 1, 1], [1, 0, 2, 3], [0, 1, 3, 4]],
    ),
    "transposing gives the sources": ("_transpose", A[:3], [[0, 1, 2, 3], [0, 2, 0], [0, 2, 1]]),
    "an absent entry is at -1": ("_locate", (*A[:3], *B[:3]), [[1, -1, -1]]),
    "position -1 gathers zero": ("_gather", (A[3], t([2, -1, 0, 2])), [[3, 0, 1, 3]]),
    "an empty run sums to zero": (
        "_segment_sum",
        (B[3], t([2, 0, 1]), t([0, 2, 2, 3])),
        [[40, 0, 20]],
    ),
    "a union sums": (
        "_merge",
        (*A, *B, False),
        [[1, 12, 20, 3, 30], [0, 2, 3, 5], [0, 2, 0, 1, 2]],
    ),
    "an intersection multiplies": ("_merge", (*A, *B, True), [[20], [0, 1, 1, 1], [2]]),
    "a computed zero stays": (
        "_merge",
        (*A, *A[:3], -A[3], False),
        [[0] * 3, [0, 2, 2, 3], [0, 2, 1]],
    ),
    "repeats sum into the dense form": ("_to_dense", MESSY, [[[1, 0, 2], [0, 0, 0], [0, 3, 0]]]),
    "alpha scales what is added": (
        "_scatter_add",
        (torch.ones(3, 3), *MESSY, 2.0),
        [[[3, 1, 5], [1, 1, 1], [1, 7, 1]]],
    ),
    "a product": ("_spmm", (*MESSY, X, False), [[[7, 7], [0, 0], [6, 15]]]),
    "a transposed product": ("_spmm", (*A, X, True), [[[1, -1], [9, 12], [2, -2]]]),
    "a product is scaled and added": (
        "_spmm_add",
        (torch.ones(3, 2), *MESSY, X, False, 2.0),
        [[[15, 15], [1, 1], [13, 31]]],
    ),
    "a transposed product is added": (
        "_spmm_add",
        (torch.ones(3, 2), *A, X, True, 1.0),
        [[[2, 0], [10, 13], [3, -1]]],
    ),
    "an unstored entry annihilates NaN": (
        "_spmm",
        (*B, t([[1.0], [NAN], [2.0]]), False),
        [[[20], [20], [60]]],
    ),
    "an empty row has maximum 0": (
        "_spmm_extreme",
        (*A, X, False, False),
        [[[6, 8], [0, 0], [6, 15]]],
    ),
    "the entries of minima": ("_spmm_extreme", (*A, X, True, True), [[[0, 0], [-1, -1], [2, 2]]]),
    "the first NaN wins": (
        "_spmm_extreme",
        (t([0, 4]), t([0, 1, 1, 2]), [1, 3], torch.ones(4), t([[1.0], [NAN], [9.0]]), False, True),
        [[[1]]],
    ),
    "sampling keeps the order": ("_sddmm", (*MESSY[:3], X, X), [[26, -1, 2, -1]]),
    "a sparse product": ("_spgemm", (*A, *B), [[70, 60], [0, 1, 1, 2], [2, 0]]),
    "dots of sparse rows": ("_sparse_dot", (*A[:3], *A, *B), [[20, 60, 0]]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_reference_gives(case):
    name, arguments, wanted = CASES[case]
    assert [result.tolist() for result in expected(name, arguments)] == wanted


@pytest.mark.parametrize("case", CASES)
def test_the_kernel_gives(case, device):
    name, arguments, wanted = CASES[case]
    arguments = mapped(lambda tensor: tensor.to(device), arguments)
    assert [result.tolist() for result in computed(name, arguments)] == wanted
