"""Runs seeded programs on dense tensors, on stock PyTorch and patched, and prints what fails."""

import argparse
import collections
import gc
import re
import sys
import tempfile
import warnings

import torch

import torchsparsefix

from ...support.isolation import Death, isolated
from . import compare, vocabulary
from .generate import generate
from .steps import MODULES, STEPS

_BATCH = 500


def _parse():
    parser = argparse.ArgumentParser("python -m tests.drop_in.programs", description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=20_000, help="how many programs to run")
    add("--seed", type=int, default=0, help="of the first program; the next has the next seed")
    add("--show", type=int, default=5, help="how many kinds of failure to shrink and print")
    return parser.parse_args()


def _prepare():
    """Triggers PyTorch's lazy imports, which take seconds, once for all children."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torchsparsefix.unpatch()
    x = torch.ones(1, requires_grad=True)
    with vocabulary.FlopCounterMode(display=False):
        vocabulary.checkpoint(torch.sin, x, use_reentrant=False).backward(torch.ones(1))
    torch.optim.SGD([x]).step()
    gc.freeze()


def _kind(program, failure):
    """Errors are grouped by the end of their message, and wrong results by their step."""
    step = program.lines[failure.line].step
    if failure.symptom.startswith("raises"):
        return "... " + re.sub(r"\[.*\]|\d+", "N", failure.symptom).split(": ")[-1][:120]
    subject = "a gradient" if (failure.variable or "").endswith(".grad") else "a tensor"
    return f"{subject} is wrong after {'backward()' if 'backward(' in step else step}"


def _run(seeds, tally, kinds):
    outcomes = dict(zip(seeds, isolated(generate, seeds, patched=False), strict=True))
    programs = {seed: found for seed, found in outcomes.items() if not isinstance(found, Death)}
    tally["programs"] += len(programs)
    for (seed, program), failure in zip(
        programs.items(), compare.failures(list(programs.values())), strict=True
    ):
        tally["lines"] += len(program.lines)
        tally["refused"] += program.refused
        tally.update(line.step for line in program.lines)
        if failure:
            kinds[_kind(program, failure)].append((failure.line, seed, program))


def _abridged(script):
    """Return a script without the data of its large matrices. If it has any, save it first."""
    short = re.sub(r"\[[-\d., \[\]]{1000,}\]", "[...]", script)
    if short == script:
        return script
    with tempfile.NamedTemporaryFile("w", suffix=".py", delete=False) as file:
        file.write(script)
    return f"# The whole of it is in {file.name}\n{short}"


def _report(kinds, show):
    for number, (kind, found) in enumerate(sorted(kinds.items(), key=lambda item: -len(item[1]))):
        found.sort(key=lambda item: item[:2])
        seeds = ", ".join(str(seed) for _, seed, _ in found[:3])
        print(f"# {len(found)} failed: {kind} (seeds {seeds})")
        if number >= show:
            continue
        if smallest := compare.shrunk(found[0][2]):
            failure = smallest[1]
            print(f"# Shrunk: {failure.variable or 'the last line'} {failure.symptom}")
            print(_abridged(compare.source(*smallest)), end="\n\n", flush=True)
        else:
            print("# The first of them did not fail again in a fresh process.\n")


def main():
    args = _parse()
    _prepare()
    tally, kinds = collections.Counter(), collections.defaultdict(list)
    seeds = range(args.seed, args.seed + args.count)
    for start in range(0, args.count, _BATCH):
        _run(seeds[start : start + _BATCH], tally, kinds)
    _report(kinds, args.show)
    failed, drawn = sum(map(len, kinds.values())), tally["lines"] + tally["refused"]
    print(
        f"{tally['programs']} programs of {args.count} are right on stock; the rest crash, hang "
        f"or do not repeat there.\nThey have {tally['lines']} lines, "
        f"{tally['lines'] / max(drawn, 1):.0%} of those drawn; stock departs from dense in the "
        f"others.\n{failed} programs fail when patched."
    )
    if unused := [step.code for step in STEPS + MODULES if not tally[step.code]]:
        print("In no program:", *unused, sep="\n  ")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
