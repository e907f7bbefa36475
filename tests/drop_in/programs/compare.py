"""Runs programs patched, and shrinks and prints the ones that fail.

Stock and patched never share a process, so neither is blamed for the other's damage to the heap.
"""

import inspect
import re
from typing import NamedTuple

from ...support.isolation import Death, isolated
from . import features, vocabulary
from .generate import Program, verified
from .world import World, difference


class Failure(NamedTuple):
    line: int  # the first after which patched is wrong
    symptom: str
    variable: str | None = None


def _is_form_open(name, history, reading):
    """Two results of zeros whose layout in stock is chance, and that it cannot form otherwise.

    They are a product with an empty matrix, and a second derivative that stock leaves dense.
    """
    alias = re.compile(rf"\b{re.escape(name)} = (t\d+\.grad)$")
    name = next((found[1] for line, _ in history if (found := alias.search(line.code))), name)
    if name.endswith(".grad") and not reading.elements.any():
        return True
    born = next(state[name] for _, state in history if name in state)
    return not born.elements.any() and any("sparse.mm" in line.code for line, _ in history)


def failure_of(program):
    """How a program departs from its states in this process, or None."""
    world = World(dense=False)
    for number, (line, want) in enumerate(zip(program.lines, program.states, strict=True)):
        try:
            world.run(line)
        except Exception as error:
            return Failure(number, f"raises {type(error).__name__}: {str(error).splitlines()[0]}")
        try:
            got = world.state()
        except ValueError as error:
            return Failure(number, f"leaves an invalid tensor: {error}")
        if found := difference(got, want):
            return Failure(number, found[1], found[0])
        history = list(zip(program.lines, program.states, strict=True))[: number + 1]
        for name, reading in want.items():
            if got[name].form != reading.form and not _is_form_open(name, history, reading):
                return Failure(number, f"is stored as {got[name].form}, not {reading.form}", name)
    return None


def failures(programs):
    """For each program, how it fails when patched, or None."""
    outcomes = isolated(failure_of, programs, patched=True)
    return [
        Failure(len(program.lines) - 1, outcome.cause) if isinstance(outcome, Death) else outcome
        for program, outcome in zip(programs, outcomes, strict=True)
    ]


def _first_failing(candidates):
    programs = isolated(verified, candidates, patched=False)
    programs = [program for program in programs if isinstance(program, Program)]
    pairs = zip(programs, failures(programs), strict=True)
    return min((pair for pair in pairs if pair[1]), key=lambda pair: pair[1].line, default=None)


def _without(lines, index):
    """The lines but one, and but those that need what it defined."""
    kept, lost = lines[:index], set()
    defined = {name for line in kept for name in re.findall(r"\b_?t\d+", line.code)}
    for line in lines[index:]:
        names = set(re.findall(r"\b_?t\d+", line.code))
        if line is lines[index] or names & lost:
            lost |= names - defined
        else:
            kept.append(line)
            defined |= names
    return kept


def shrunk(program):
    """A shortest failing part of a program, with its failure.

    None if the whole does not pass on stock and fail patched once more, in fresh processes.
    """
    best, found = None, _first_failing([program.lines])
    while found:
        best, lines = found, found[0].lines[: found[1].line + 1]
        found = _first_failing([_without(lines, index) for index in range(len(lines))])
    return best


def _words(code):
    return set(re.findall(r"(?<![.\w])\w+", code))


def _definitions(code, found):
    """Add to `found` the source of each of our functions that `code` needs, by name."""
    for module in (vocabulary, features):
        for word in sorted(_words(code) & vars(module).keys()):
            value = getattr(module, word)
            if word not in found and getattr(value, "__module__", None) == module.__name__:
                found[word] = inspect.getsource(value)
                _definitions(found[word], found)
    return found


def source(program, failure):
    """A script that fails as the program does, and passes without its import of the package."""
    body = [line.code for line in program.lines[: failure.line + 1]]
    if name := failure.variable:
        want = program.states[failure.line].get(name)
        if want is None:
            body.append(f"assert {name} is None")
        else:
            shape, dtype, requires_grad = want.facts
            body += [
                f"assert {name}.layout is {want.form[0]}",
                f"assert {name}.requires_grad is {requires_grad}",
                *[f"assert {name}.sparse_dim() == {dims}" for dims in want.form[1:2]],
                f"want = torch.tensor({want.elements.tolist()}, dtype=torch.{want.elements.dtype})",
                f"want = want.reshape({shape}).to({dtype})",
                f"torch.testing.assert_close({name}.detach().to_dense(), want)",
            ]
    definitions = _definitions("\n".join(body), {})
    words = _words("\n".join([*body, *definitions.values()])) | {"torch"}
    imports = [line for word, line in vocabulary.IMPORTS.items() if word in words]
    return "\n".join([*imports, "import torchsparsefix", "", *definitions.values(), *body])
