"""True facts about a pattern never change a result, and a mere claim is not believed."""

import pytest
import torch

from torchsparsefix._primitives import facts, reference
from torchsparsefix._primitives.schemas import SCHEMAS

from ..support.settings import has_cpu_kernels
from .samples import SAMPLES, assert_same_bits, computed, inexact, mapped, pattern_slots

WITH_FACTS = [name for name in SCHEMAS if "facts=" in SCHEMAS[name]]


def found(arguments):
    return [reference._check(*arguments[slot : slot + 3]) for slot in pattern_slots(arguments)]


@pytest.mark.sampled(12)
@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
@pytest.mark.parametrize("name", WITH_FACTS)
def test_facts_never_change_a_result(name, large, device):
    for label, arguments in SAMPLES[name](torch.float32, large):
        known = found(arguments)
        variants = [known, known[:1], [facts.VALID] * len(known)]
        if has_cpu_kernels(device):
            variants.append([facts.FLAGGED] * len(known))
        arguments = mapped(lambda tensor: inexact(tensor).to(device), arguments)
        wanted = computed(name, arguments)
        for given in variants:
            assert_same_bits(computed(name, (*arguments, *given)), wanted, f"{label}: {given}")


@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
def test_a_copy_on_the_cpu_finds_the_order(large):
    for label, arguments in SAMPLES["_copy"](torch.float32, large):
        assert [torch.ops.sparsefix._copy(*arguments)[2] & facts.BITS] == found(arguments), label


def test_a_flag_does_not_excuse_an_index_from_its_check():
    outside = (None, torch.tensor([[0, 5]]), [5], torch.ones(2))
    with pytest.raises(RuntimeError, match="an index is out of bounds"):
        torch.ops.sparsefix._to_dense(*outside, facts.FLAGGED)
