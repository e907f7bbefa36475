"""Checks the contenders of a case against the right answer, then times them in turns.

Everything here runs on stock PyTorch, except inside our contender's `context`.
"""

import contextlib
import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torchsparsefix

from . import answers
from .results import BYTES, COPY, MULTIPLY_ADDS, OURS, Timing

# Longer than idle OpenMP threads spin before they sleep.
_SETTLE_SECONDS = 0.012
_PROMPT_SECONDS, _PATIENCE_SECONDS = 0.0005, 0.3
_LEAST_ROUNDS = 3
_GROWTH_PAGES, _MOST_WARM_UPS = 128, 12
_DENSE_SIDES, _DENSE_CALLS = {"cpu": 768, "cuda": 4096}, 12
MOST_SPREAD = 3


class WrongResult(Exception):
    """Our own result is wrong, so no figure of the run means anything."""


class Effort(NamedTuple):
    """Each contender has `rounds` turns, or three if by then it has used `budget` seconds.

    It has no further turn once it has used `ceiling` seconds. Calls that long vary little.
    """

    rounds: int
    turn: float
    budget: float
    attempts: int = 3
    ceiling: float = math.inf


@contextlib.contextmanager
def patched() -> Iterator[None]:
    torchsparsefix.patch()
    try:
        yield
    finally:
        torchsparsefix.unpatch()


@dataclass
class Contender:
    name: str
    call: Callable[[], Any]
    read: Callable[[Any], Any] = answers.of_torch
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    skip: str | None = None  # why it must not run
    calls_per_turn: float = math.inf
    thread_pool: str = "torch"


@dataclass
class Case:
    """Ours is the first contender. `operands` are its inputs, which count as bytes moved.

    If the calls update something in place, `reset` brings it to the state that `expected` assumes.
    `cancels` says that terms have both signs. A call that iterates moves its operands and does its
    `multiply_adds` in each of its `passes`.
    """

    contenders: list[Contender]
    expected: Any
    operands: Sequence[Tensor] = field(default_factory=list)
    tolerance: float | None = None
    reset: Callable[[], Any] = lambda: None
    cancels: bool = False
    multiply_adds: int = 0
    passes: int = 1


def size_in_bytes(value: Tensor | Sequence[Tensor]) -> int:
    if not isinstance(value, Tensor):
        return sum(map(size_in_bytes, value))
    if value.layout is torch.strided:
        return min(value.nbytes, value.untyped_storage().nbytes())
    value = value.detach()
    if value.is_sparse:
        return size_in_bytes([value._indices(), value._values()])
    return size_in_bytes([value.crow_indices(), value.col_indices(), value.values()])


def clock(device: str) -> float:
    """The time at which the device has finished everything asked of it so far."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _settle() -> None:
    """Lets the last library's threads fall asleep, without letting this core go idle."""
    end = time.perf_counter() + _SETTLE_SECONDS
    while time.perf_counter() < end:
        pass


def _wake(threads: int) -> None:
    """Runs small parallel regions until several in a row are prompt, or patience runs out.

    A thread can wake on a core that another is spinning on. Until the system moves it, every
    parallel region takes a whole time slice.
    """
    work, prompt = torch.empty(threads << 15), 0
    end = time.perf_counter() + _PATIENCE_SECONDS
    while prompt < 5 and (start := time.perf_counter()) < end:
        work.fill_(1)
        prompt = prompt + 1 if time.perf_counter() - start < _PROMPT_SECONDS else 0


def _resident_pages() -> int:
    with contextlib.suppress(OSError), open("/proc/self/statm") as file:
        return int(file.read().split()[1])
    return 0


def _turn(contender: Contender, seconds: float, threads: int, device: str) -> list[float]:
    """The times of successive calls, each with the release of its result.

    After a change of contender, malloc can put a dozen results in fresh memory before reusing any.
    That is no part of a steady loop, so a call that leaves the process larger does not count.
    """
    with contender.context():
        if threads > 1 and (contender.thread_pool, device) == ("torch", "cpu"):
            _wake(threads)
        times: list[float] = []
        spent, calls, warm_ups, resident = 0.0, 0, 0, _resident_pages()
        while not times or (spent < seconds and calls < contender.calls_per_turn):
            start = clock(device)
            contender.call()
            taken, calls = clock(device) - start, calls + 1
            if taken > _PROMPT_SECONDS and calls < contender.calls_per_turn:
                before, resident = resident, _resident_pages()
                if resident - before > _GROWTH_PAGES and warm_ups < _MOST_WARM_UPS:
                    warm_ups += 1
                    continue
            times.append(taken)
            spent += taken
    return times


def _check(case: Case, timing: Timing, device: str) -> Iterator[Contender]:
    """The contenders that are right. The others are noted in `timing`, with the reason."""
    for contender in case.contenders:
        if contender.skip:
            timing.excluded[contender.name] = f"skipped: {contender.skip}"
            continue
        case.reset()
        try:
            with contender.context():
                start = clock(device)
                result = contender.call()
                seconds = clock(device) - start
        except Exception as error:  # each library has its own types
            if contender.name == OURS:
                raise
            message = str(error).strip().partition("\n")[0]
            timing.excluded[contender.name] = f"raises {type(error).__name__}: {message[:100]}"
            continue
        wrong = answers.difference(
            contender.read(result), case.expected, case.tolerance, case.cancels
        )
        if contender.name == OURS:
            if wrong:
                raise WrongResult(f"our result is wrong in {timing.name}: {wrong}")
            timing.first_call = seconds
            timing.bytes = size_in_bytes([*case.operands, result]) if case.operands else 0
        if wrong:
            timing.excluded[contender.name] = f"wrong: {wrong}"
        else:
            yield contender


def _copy(size: int, device: str) -> Contender:
    """Reads half of `size` bytes and writes the other half, into memory that already exists."""
    source, target = torch.ones(2, max(size // 8, 1), dtype=torch.int32, device=device)
    return Contender(COPY, lambda: target.copy_(source))


@cache
def _dense_rate(dtype: torch.dtype, threads: int, device: str) -> float:
    """Multiply-adds a second, in the fastest of several products of dense square matrices."""
    side = _DENSE_SIDES[device]
    left, right, out = torch.ones(3, side, side, dtype=dtype, device=device)
    product = Contender("", lambda: torch.mm(left, right, out=out), calls_per_turn=_DENSE_CALLS)
    return side**3 / min(_turn(product, math.inf, threads, device))


def _add_floor(case: Case, timing: Timing, device: str) -> None:
    floors = {BYTES: timing.seconds[COPY]}
    if case.multiply_adds:
        dtype = torch.promote_types(case.operands[0].dtype, torch.float32)
        floors[MULTIPLY_ADDS] = case.multiply_adds / _dense_rate(dtype, timing.threads, device)
    timing.multiply_adds = case.multiply_adds
    timing.bound = max(floors, key=floors.__getitem__)
    timing.floor = case.passes * floors[timing.bound]
    timing.distance = timing.seconds[OURS] / timing.floor


def _rounds(
    contenders: list[Contender], effort: Effort, threads: int, device: str
) -> dict[str, list[list[float]]]:
    turns: dict[str, list[list[float]]] = {contender.name: [] for contender in contenders}
    thread_pool = None
    gc.disable()
    try:
        for done in range(effort.rounds):
            for contender in contenders:
                taken = turns[contender.name]
                allowed = effort.budget if done >= _LEAST_ROUNDS else effort.ceiling
                if sum(map(sum, taken)) > allowed:
                    continue
                if contender.thread_pool != thread_pool and threads > 1:
                    _settle()
                thread_pool = contender.thread_pool
                taken.append(_turn(contender, effort.turn, threads, device))
    finally:
        gc.enable()
    return turns


def measure(case: Case, timing: Timing, effort: Effort, device: str) -> None:
    """Fills in `timing`: for each contender, the median over its turns of a turn's median.

    While another process holds a core, every parallel region can stall for milliseconds. So all
    contenders are timed again if the median of any is far above its own fastest call.
    """
    contenders = list(_check(case, timing, device))
    if timing.bytes:
        contenders.insert(1, _copy(timing.bytes, device))
    fastest = {contender.name: math.inf for contender in contenders}
    for _ in range(effort.attempts):
        for name, turns in _rounds(contenders, effort, timing.threads, device).items():
            # The first half of a turn's calls warms the caches and wakes the threads.
            timing.seconds[name] = median(median(turn[len(turn) // 2 :]) for turn in turns)
            fastest[name] = min(fastest[name], *map(min, turns))
        timing.unsteady = [n for n in fastest if timing.seconds[n] > MOST_SPREAD * fastest[n]]
        if not timing.unsteady:
            break
    if timing.bytes:
        _add_floor(case, timing, device)


def measure_together(cases: list[tuple[Case, Timing]], effort: Effort, device: str) -> None:
    """Fill in many timings of ours beside stock, patching once a round for all of them.

    Patching takes longer than a thousand small calls. So here no contender's context does it.
    """
    turns: dict[tuple[int, str], list[float]] = {}
    gc.disable()
    try:
        for done in range(effort.rounds):
            for slot in (0, 1):
                with contextlib.nullcontext() if slot else patched():
                    for number, (case, timing) in enumerate(cases):
                        contender = case.contenders[slot]
                        if not done and contender.name == OURS:
                            list(_check(replace(case, contenders=[contender]), timing, device))
                        turn = _turn(contender, effort.turn, timing.threads, device)
                        taken = turns.setdefault((number, contender.name), [])
                        taken.append(median(turn[len(turn) // 2 :]))
    finally:
        gc.enable()
    for (number, name), taken in turns.items():
        cases[number][1].seconds[name] = median(taken)
