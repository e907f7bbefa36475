"""Runs the chosen cases and records their figures."""

import platform
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import torch

import torchsparsefix
from examples import gcn
from torchsparsefix._primitives import backends

from ..cases import embeddings, few, footprint, graphs, jobs, prepared, small, solves, whole
from ..cases import operators as cases
from ..rivals.peers import Peers, SciPy
from . import everyday, matrices, rows
from .cells import threads_in_words, times
from .results import FORCED, STOCK, TINY, Results, Timing
from .timing import Case, Effort, WrongResult, measure, measure_together

_EFFORT = Effort(rounds=5, turn=0.012, budget=0.1, ceiling=0.4)
# For the few-entries cases, which are many, and for a GPU, where time is dear.
_BRIEF_EFFORT = Effort(rounds=5, turn=0.004, budget=0.015, attempts=2)
_QUICK_EFFORT = Effort(rounds=3, turn=0.003, budget=0, attempts=2)
_SMALL_EFFORT = Effort(rounds=3, turn=0.001, budget=0)
_VENDORS = {"AuthenticAMD": "AMD", "GenuineIntel": "Intel"}


@dataclass
class Options:
    device: str
    threads: list[int]
    quick: bool
    filter: re.Pattern[str]
    paths: list[Path]
    peers: Peers
    scale: float  # of the generated matrices

    @property
    def share(self) -> float:
        """Of the full work in every size and training run."""
        return 0.1 if self.quick else 1


def _processor(item: str) -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(rf"{item}\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def describe(options: Options) -> dict[str, str]:
    setup = {"device": options.device, "CPU": _processor("model name")}
    setup["vendor"] = _VENDORS.get(_processor("vendor_id"), "other")
    setup["backend"] = backends.current()
    if options.device == "cuda":
        setup["GPU"] = torch.cuda.get_device_name()
        setup["backend"] = "native" if backends.is_native("cuda") else "reference"
    setup["run"] = "quick" if options.quick else "full"
    if options.scale != 1:
        setup["scale"] = f"{options.scale:g}"
    setup |= {"torchsparsefix": torchsparsefix.__version__, "torch": str(torch.__version__)}
    return setup | {peer.name: peer.version for peer in options.peers.members}


def _plan(options: Options, results: Results) -> Iterator[tuple[Timing, Callable[[], Case]]]:
    """Every case, matrix by matrix, so that one matrix is in memory at a time."""
    files, trainable = matrices.find(options.paths)
    sources = {name: partial(matrices.read, path) for name, path in files.items()}
    makers: dict[str, Callable[[], matrices.Matrix]]
    makers = {**sources, **matrices.generated(options.scale * options.share), TINY: matrices.tiny}

    @lru_cache(maxsize=1)
    def matrix(name: str) -> matrices.Matrix:
        torch.manual_seed(0)
        made = (makers | matrices.SMALL)[name]()
        results.matrices[name] = [*made.shape, made.entries]
        return made.to(options.device)

    def operation(build: Callable[..., Case], name: str) -> Case:
        operand = matrix(name)
        torch.manual_seed(1)
        return build(operand, Peers() if name == TINY else options.peers)

    def training(build: Callable[..., Case], name: str) -> Case:
        data = gcn.load(*trainable[name]) if name in trainable else gcn.generate()
        return build(data, round(200 * options.share))

    @lru_cache(maxsize=1)
    def few_operands(dtype: str) -> few.Operands:
        torch.manual_seed(0)
        return few.Operands.of(dtype, round(few.DENSE_BYTES * options.share))

    def few_entries(build: Callable[..., Case], dtype: str) -> Case:
        return build(few_operands(dtype))

    def model(build: Callable[..., Case], name: str) -> Case:
        torch.manual_seed(0)
        return build(options.device)

    def model_with_peers(build: Callable[..., Case], name: str) -> Case:
        return model(partial(build, peers=options.peers), name)

    def table(build: Callable[..., Case], name: str) -> Case:
        return model_with_peers(partial(build, rows=round(embeddings.ROWS * options.share)), name)

    def grid(build: Callable[..., Case], name: str) -> Case:
        return build(max(2, round(solves.SIDE * (options.scale * options.share) ** 0.5)))

    others = [*rows.ROUTES, *rows.CLIFFS, *rows.PREPARED, *rows.JOBS, rows.SET_UP, *rows.ON_GRAPHS]
    groups: list[tuple[str, list[rows.Row], Callable[..., Case]]] = [
        (name, rows.OPERATIONS + ([*rows.DENSE, rows.HOST] if name == TINY else others), operation)
        for name in makers
    ]
    groups += [
        (name if name in makers | matrices.SMALL else f"{name}-sized", [row], operation)
        for name, row in (*rows.SMALL_STEPS.items(), *rows.GEOMETRIC * graphs.IS_AVAILABLE)
    ]
    groups += [(dtype, [rows.FEW], few_entries) for dtype in few.DTYPES]
    groups += [(name, [rows.TRAINING], training) for name in trainable or ["generated"]]
    groups += [
        (prepared.LAYER, [rows.PRUNED], model),
        ("x".join(map(str, jobs.WEIGHT)), rows.LAYERS, model_with_peers),
        (whole.TRANSFORMER, [rows.TRANSFORMER], model_with_peers),
        ("skewed", rows.TABLES, table),
        ("random", rows.SCATTER, lambda build, x: model(partial(build, share=options.share), x)),
    ]
    if any(isinstance(peer, SciPy) for peer in options.peers.members):
        groups.append((solves.GRID, rows.SOLVES, grid))
    for threads in options.threads:
        for name, group, make in groups:
            for row in group:
                for variant, build in row.variants.items():
                    timing = Timing(row.key, variant, name, threads)
                    if row is rows.FEW and not few.exists(variant, name):
                        continue
                    if options.device in row.targets and options.filter.search(timing.name):
                        yield timing, partial(make, build, name)


def _measure(build: Callable[[], Case], timing: Timing, options: Options, results: Results) -> str:
    """Records one case, and returns a line about it.

    A GPU is hard to come by. So there a failure of ours is recorded, and the run goes on.
    """
    on_gpu = options.device == "cuda"
    effort = _BRIEF_EFFORT if on_gpu or timing.matrix in few.DTYPES else _EFFORT
    try:
        case = cases.with_forced_route(build()) if on_gpu else build()
        measure(case, timing, _QUICK_EFFORT if options.quick else effort, options.device)
    except (WrongResult, RuntimeError) as error:
        if not on_gpu:
            raise
        results.failures[timing.name] = str(error).strip().partition("\n")[0]
        return f"FAILED: {results.failures[timing.name]}"
    results.timings.append(timing)
    shown = STOCK, timing.fastest(rows.ROWS[timing.row].baseline.names), timing.best_rival
    rivals = dict.fromkeys(name for name in shown if name in timing.seconds)
    notes = [f"{times(timing.speedup(name))} {name}" for name in rivals]
    if timing.distance:
        notes.append(f"takes {times(timing.distance)} the floor")
    if forced := timing.speedup(STOCK, of=FORCED):
        notes.append(f"forced {times(forced)} {STOCK}")
    notes += [f"{name} {reason}" for name, reason in timing.excluded.items()]
    notes += [f"{name} unsteady" for name in timing.unsteady]
    return "; ".join(notes)


def _measure_small(side: int, entries: int, options: Options, results: Results) -> None:
    """Time every call that stock serves on one small matrix, at the first thread count."""
    calls, name = small.calls(), f"{side}x{side}"
    torch.set_num_threads(threads := options.threads[0])
    given = small.operands(matrices.scattered(side, side, entries))
    timed = [
        (small.case(call, given), Timing(rows.SMALL[side, entries].key, title, name, threads))
        for title, call in calls.items()
        if small.fits(call, side)
    ]
    measure_together(timed, _SMALL_EFFORT, options.device)
    results.timings += [timing for _, timing in timed]


def _plan_everyday(options: Options) -> list[tuple[everyday.Plan, Callable[[], matrices.Matrix]]]:
    """List the everyday cases by matrix, at the first thread count. They need SciPy."""
    if not any(isinstance(peer, SciPy) for peer in options.peers.members):
        return []
    scale, files = options.scale * options.share, matrices.find(options.paths)[0]
    makers: dict[str, Callable[[], matrices.Matrix]]
    makers = {name: partial(matrices.read, path) for name, path in files.items()}
    makers |= matrices.generated(scale) | everyday.long_rows(scale)
    plans = (everyday.plan(name, options.threads[0], options.filter.search) for name in makers)
    return [(plan, make) for plan, make in zip(plans, makers.values(), strict=True) if plan]


def run(options: Options, results: Results) -> None:
    """Adds to `results` as it goes, so that an interrupted run keeps what it has measured."""
    plan = list(_plan(options, results))
    chosen = [name for name in footprint.WORKLOADS if options.filter.search(f"memory/{name}")]
    workloads = footprint.with_yardsticks(chosen)
    imports = options.filter.search("import")
    smalls = [size for size, row in rows.SMALL.items() if options.filter.search(row.key)]
    smalls *= options.device == "cpu"
    beside_scipy = _plan_everyday(options)
    if not (plan or workloads or imports or smalls or beside_scipy):
        raise gcn.BadInput(f"no case on {options.device} matches {options.filter.pattern!r}")
    start = time.perf_counter()

    def say(text: str) -> None:
        print(f"{time.perf_counter() - start:4.0f} s  {text}", file=sys.stderr, flush=True)

    with torchsparsefix.unpatched():
        for number, (timing, build) in enumerate(plan, 1):
            torch.set_num_threads(timing.threads)
            for peer in options.peers.members:
                peer.set_threads(timing.threads)
            notes = _measure(build, timing, options, results)
            where = f"{timing.name}, {threads_in_words(timing.threads)}"
            say(f"{number:>3}/{len(plan)}  {where:<48}  {notes}")
        for side, entries in smalls:
            say(rows.SMALL[side, entries].title)
            _measure_small(side, entries, options, results)
        for calls, make in beside_scipy:
            say(f"everyday calls on {(name := calls[0][2].matrix)}")
            torch.manual_seed(0)
            torch.set_num_threads(options.threads[0])
            results.matrices[name] = [*(a := make()).shape, a.entries]
            results.timings += everyday.measure(calls, a, _QUICK_EFFORT)

    if workloads and not footprint.can_measure(options.device):
        say("memory is skipped: this system cannot reset a process's peak resident size")
    elif workloads:
        say(f"memory and growth of {', '.join(workloads)}")
        nodes = round(footprint.NODES * options.share)
        results.growth = footprint.growth(workloads, nodes, options.device, max(options.threads))
    if imports:
        say("import time")
        results.imports = footprint.import_seconds(1 if options.quick else 3)
    say("done")
