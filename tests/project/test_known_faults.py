"""Every case of the catalogue behind ``python -m torchsparsefix check``, patched and in process."""

from pathlib import Path

import pytest
import torch

from torchsparsefix._selftest import case as helpers
from torchsparsefix._selftest.cases import GROUPS

CASES = [case for group in GROUPS for case in group.cases]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_known_fault_is_fixed(case, device):
    case.run(device)


def test_cases_have_distinct_names_and_symptoms():
    assert len({case.name for case in CASES}) == len({case.symptom for case in CASES}) == len(CASES)


def test_every_case_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "fixed.md").read_text().replace("\\*", "*")
    assert [case.name for case in CASES if f"| {case.symptom} |" not in page] == []


@pytest.mark.parametrize(
    "result",
    [
        lambda: torch.tensor([[1.0, 3.0]]),
        lambda: torch.tensor([1.0, 2.0]),
        lambda: torch.tensor([[1, 2]]),
        lambda: helpers.csr([0, 2], [1, 0], torch.tensor([2.0, 1.0]), (1, 2)),
        lambda: helpers.coo([[0, 0], [1, 0]], torch.tensor([2.0, 1.0]), (1, 2), is_coalesced=True),
    ],
    ids=["value", "shape", "dtype", "unsorted", "false flag"],
)
def test_the_comparison_notices_a_difference(result):
    with pytest.raises(AssertionError):
        helpers.same(result(), torch.tensor([[1.0, 2.0]]))


def test_an_accepted_call_does_not_count_as_refused():
    with pytest.raises(AssertionError):
        helpers.refused(lambda: torch.ones(1))
