"""On a GPU, the primitives that need no size neither wait for the stream nor break a capture."""

from itertools import islice

import pytest
import torch

from torchsparsefix._primitives import facts

from ..kernels.samples import SAMPLES, assert_same, computed, expected, mapped
from .devices import NEVER_WAITING, library, needs_gpu, on, patterns_among, with_facts

ops = torch.ops.sparsefix

CASES = [(name, known) for name in NEVER_WAITING for known in ("nothing", "flags")]
CASES += [("_sort", "flags"), ("_coalesce", "flags")]


def calls(name, known):
    """Samples, with and without their facts. A sort waits unless its operand is flagged."""
    for label, arguments in islice(SAMPLES[name](torch.float32, False), 0, None, 7):
        told = with_facts(name, arguments, known)
        has_entries = all(p[1].numel() for p in patterns_among(arguments).values())
        if has_entries and (name in NEVER_WAITING or told[-1] == facts.FLAGGED):
            yield label, arguments, told


def doubled(tensor):
    return tensor.mul_(2) if tensor.is_floating_point() else tensor


@needs_gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(("name", "known"), CASES)
def test_a_captured_primitive_replays_on_new_values(name, known, gpu):
    for label, arguments, told in calls(name, known):
        given, graph = on(gpu, told), torch.cuda.CUDAGraph()
        computed(name, given)
        with torch.cuda.graph(graph):
            captured = computed(name, given)
        mapped(doubled, given)
        graph.replay()
        assert_same(captured, expected(name, mapped(doubled, on("cpu", arguments))), label)


@needs_gpu
@pytest.mark.parametrize(("name", "known"), CASES)
def test_a_primitive_returns_while_the_stream_is_busy(name, known, gpu):
    given = [on(gpu, told) for _, _, told in islice(calls(name, known), 6)]
    for arguments in given:
        computed(name, arguments)  # loading a kernel may wait
    asleep = torch.cuda.Event()
    torch.cuda._sleep(1_000_000_000)
    asleep.record()
    torch.cuda.set_sync_debug_mode("error")  # it hears of torch's own waits only
    try:
        for arguments in given:
            computed(name, arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert given and not asleep.query()


def test_the_probe_accepts_the_device_and_refuses_one_that_is_not_there(gpu):
    probe, invalid_device = library().sparsefix_cuda_probe, 101
    assert (probe(0), probe(100), probe(-1), probe(0)) == (0, invalid_device, invalid_device, 0)
    assert ops._gather(torch.ones(1, device=gpu), torch.tensor([0], device=gpu)).item() == 1


@needs_gpu
def test_the_probe_leaves_a_capture_intact(gpu):
    total, graph = torch.zeros(1, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        status = library().sparsefix_cuda_probe(0)
        total += 1
    graph.replay()
    assert (status, total.item()) == (0, 1)
