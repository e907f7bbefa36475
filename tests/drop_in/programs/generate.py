"""Draws the program of a seed, line by line, running it on dense tensors and on stock PyTorch."""

import itertools
import random
import re
from typing import NamedTuple

import torch

from . import inputs
from .steps import (
    AFTER_BACKWARD,
    BACKWARD,
    BEYOND_STOCK,
    FUNCTIONS,
    INDEXING,
    MODULES,
    NEW_MODULES,
    STEPS,
)
from .world import Line, World, difference

_LARGEST = 2000  # beyond this, float32 rounds too much to compare
_LARGE_EVERY = 250
_LAYOUTS = ["to_sparse()"] * 3 + ["to_sparse_csr()"] * 3
_LAYOUTS += ["to_sparse_csc()", "to_sparse_bsr((2, 2))"]
_LITERALS = {
    "k": ["2", "-1", "0.5", "-2", "4", "1"],
    "dim": ["0", "1"],
    "flag": ["True", "False"],
    "first": ["0", "1", "2"],
    "layout": _LAYOUTS,
}


def _tensor(test):
    return lambda value: isinstance(value, torch.Tensor) and test(value)


def _dense(dims):
    return _tensor(lambda t: t.layout is torch.strided and t.dim() == dims)


# For each kind of field, what a live variable must be to fill it.
KINDS = {
    **dict.fromkeys("ab", _tensor(lambda t: t.layout is not torch.strided and t.dim() == 2)),
    **dict.fromkeys("xy", _dense(2)),
    **dict.fromkeys("tu", _tensor(lambda t: t.dim() == 2)),
    **dict.fromkeys("vw", _dense(1)),
    "s": _dense(0),
    "o": lambda value: isinstance(value, torch.optim.Optimizer),
    **dict.fromkeys("mn", lambda value: isinstance(value, torch.nn.Module)),
    "r": _tensor(lambda t: t.requires_grad and t.layout is torch.strided),
    "q": _tensor(lambda t: t.requires_grad and t.layout is not torch.strided),
    "g": _tensor(lambda t: t.requires_grad),
    "of": _tensor(lambda t: t.requires_grad and t.is_leaf),
    "learnt": _tensor(lambda t: t.is_leaf and t.grad is not None),
    "free": _tensor(lambda t: not t.requires_grad),
}
_DIMS = {"x": 2, "y": 2, "v": 1, "w": 1, "s": 0}
_CONSTRUCTIBLE = {*"abtu", *_DIMS}


class Program(NamedTuple):
    lines: list
    states: list  # after each line: the twin's elements, in stock's layouts
    refused: int = 0  # lines that were drawn, and that dense tensors take and stock does not


def _fixed_counts(world, line):
    """Compressed tensors whose entry count stock would change only by accident in this line.

    It resizes strided values over the memory in between. Through an alias it also fills empty
    arrays, which other tensors may hold, and changes what a graph has saved.
    """
    tensors = [x for x in world.variables.values() if KINDS["a"](x) and not x.is_sparse]
    is_alias = re.search(r"\.data|\.detach\(\)", line.code)
    return [
        (x, x._nnz())
        for x in tensors
        if not x.detach().values().is_contiguous()
        or (is_alias and (not x._nnz() or _has_graph(world)))
    ]


def _has_graph(world):
    return any(not x.is_leaf for x in world.variables.values() if KINDS["g"](x))


def _is_accident(world, line):
    """The other lines of "Known differences" in docs/drop_in.md."""
    variables = world.variables
    twice = re.search(r"add\((t\d+), (t\d+), out=", line.code)
    alias = re.search(r"(div|neg|abs)\(.*out=(t\d+)\.d", line.code)
    lost = re.search(r"(t\d+)\.d\S+\.mul_\((?!1\)).*\.add_", line.code)
    coo = [x for x in variables.values() if KINDS["a"](x) and x.is_sparse]
    return (
        (twice and variables[twice[1]] is variables[twice[2]])
        or (alias and variables[alias[2]].is_sparse)
        or (lost and variables[lost[1]].is_sparse)
        or (".data = " in line.code and _has_graph(world))
        or any(len(x._indices()) != x.sparse_dim() for x in coo)
    )


def _agreed_state(dense, stock, line):
    """Runs `line` in both worlds. Returns the state, or the name of the world that departed."""
    try:
        dense.run(line)
        want = dense.state()
    except Exception:
        return "dense"
    if not all((abs(r.elements) < _LARGEST).all() for r in want.values()):
        return "dense"
    fixed = _fixed_counts(stock, line)
    try:
        stock.run(line)
        got = stock.state()
    except Exception:
        return "stock"
    if difference(got, want) or any(tensor._nnz() != count for tensor, count in fixed):
        return "stock"
    if _is_accident(stock, line):
        return "stock"
    return {name: reading._replace(form=got[name].form) for name, reading in want.items()}


def verified(lines):
    """The program of these lines, if stock gets it right."""
    dense, stock, states = World(dense=True), World(dense=False), []
    for line in lines:
        states.append(_agreed_state(dense, stock, line))
        if isinstance(states[-1], str):
            return None
    return Program(lines, states)


def _ways(step):
    """List how the calls start that run an expression in the mode or on prepared matrices."""
    if step not in BEYOND_STOCK:
        return ["densified('prepared', ", "in_mode("]
    ways = ["mode", "prepared, in the mode"]
    if "cat(" not in step.code:  # slices of a prepared matrix are ordinary, and need the mode
        ways += ["prepared"] * 2
    return [f"densified({way!r}, " for way in ways]


class _Writer:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.dtype, self.form = rng.choice(inputs.DTYPES), rng.choice(inputs.FORMS)
        self.side = inputs.SMALL
        if seed % _LARGE_EVERY == _LARGE_EVERY - 1:
            self.side, self.dtype = inputs.LARGE, "float64"
        self.learning = self.dtype != "int64" and rng.random() < 0.6
        self.dense, self.stock = World(dense=True), World(dense=False)
        self.lines, self.states, self.refused = [], [], 0
        self.sources = {}  # for each variable, those that it was computed from

    def _keep(self, line):
        state = _agreed_state(self.dense, self.stock, line)
        if not isinstance(state, str):
            self.lines.append(line)
            self.states.append(state)
            return True
        self.dense = World(True, self.lines)
        if state == "stock":
            self.refused += 1
            self.stock = World(False, self.lines)
        return False

    def _fresh(self):
        return f"t{len(self.lines)}"

    def _construct(self, kind):
        rng, name = self.rng, self._fresh()
        learnable = self.learning and rng.random() < 0.55
        if kind in _DIMS:
            line = inputs.dense(rng, self.side, name, self.dtype, _DIMS[kind], learnable)
        else:
            form = self.form if rng.random() < 0.85 else rng.choice(inputs.FORMS)
            line = inputs.sparse(rng, self.side, name, self.dtype, form, learnable)
        self.sources[name] = {f"{name}_leaf", f"{name}_values"}
        return name if self._keep(line) else None

    def _live(self, kind):
        variables = self.stock.variables
        return [name for name in variables if name[0] != "_" and KINDS[kind](variables[name])]

    def _operand(self, kind, taken):
        """Recent variables are likelier, so that lines build on each other."""
        names = self._live(kind)
        if kind == "of":
            names = [n for n in names if any(n in self.sources.get(t, ()) for t in taken)]
        elif self.rng.random() < 0.8:
            names = [name for name in names if name not in taken]
        if kind in _CONSTRUCTIBLE and (not names or self.rng.random() < 0.05):
            return self._construct(kind)
        weights = [1.7**age for age in range(len(names))]
        return self.rng.choices(names, weights)[0] if names else None

    def _is_tensor(self, name):
        return isinstance(self.stock.variables[name], torch.Tensor)

    def _is_learnable_and_sparse(self, name):
        return KINDS["q"](self.stock.variables[name])

    def _is_alike_in_the_mode(self, step, names):
        """The mode changes a sparse operand's gradient, and the layout of that of its factor.

        Nor does it promise to keep an operand's entries in their order, or uncoalesced.
        """
        if step.code.startswith("{new} = like(") or step in INDEXING:
            return False
        if "*" in step.code:
            return step in BACKWARD or not any(self.stock.variables[x].requires_grad for x in names)
        return step in BACKWARD or not any(map(self._is_learnable_and_sparse, names))

    def _called_another_way(self, step, code, twin, names):
        """Perhaps make an expression a function of its tensors, and hand that to another caller."""
        rng, listed = self.rng, ", ".join(names)
        (new, code), (_, twin) = code.split(" = ", 1), twin.split(" = ", 1)

        def perhaps_checkpointed(*texts):
            if not any(self.stock.variables[x].requires_grad for x in names) or rng.random() > 0.2:
                return texts
            how = f"use_reentrant={rng.random() < 0.3}"
            return [f"checkpoint(lambda {listed}: {text}, {listed}, {how})" for text in texts]

        if step in BEYOND_STOCK or (step in FUNCTIONS and rng.random() < 0.2):
            way = rng.choice(_ways(step))
            code, twin = perhaps_checkpointed(code, twin)
            masked = (f"masked({x})" if self._is_learnable_and_sparse(x) else x for x in names)
            code = f"{way}lambda {listed}: {code}, {listed})"
            twin = f"(lambda {listed}: {twin})({', '.join(masked)}).clone()"
        code, twin = perhaps_checkpointed(code, twin)
        return f"{new} = {code}", f"{new} = {twin}"

    def attempt(self, step):
        rng, fields = self.rng, re.findall(r"{(\w+)}", step.code)
        kinds = [kind for kind in dict.fromkeys(map(str.lower, fields)) if kind in KINDS]
        if not all(kind in _CONSTRUCTIBLE or self._live(kind) for kind in kinds):
            return False
        if "requires_grad_()" in step.code and any("checkpoint(" in x.code for x in self.lines):
            return False  # a checkpoint must recompute what it computed
        operands = {}
        for kind in kinds:
            operands[kind] = self._operand(kind, operands.values())
            if operands[kind] is None:
                return False
        filled = {field: rng.choice(_LITERALS[field]) for field in fields if field in _LITERALS}
        filled |= {**operands, "new": self._fresh()}
        contexts, written = [], filled["new"]
        for field in filter(str.isupper, fields):
            written = operands[field.lower()]
            tensor, route = self.stock.variables[written], rng.choice(["", "", "", ".data"])
            if tensor.requires_grad and (tensor.is_leaf or "out=" in step.code):
                route, contexts = rng.choice([".data", ".detach()", ""]), ["torch.no_grad()"]
            filled[field] = written + route
        code, twin = (text.format(**filled) for text in (step.code, rng.choice(step.twins)))
        names = [x for x in dict.fromkeys(operands.values()) if self._is_tensor(x)]
        if step.is_expression:
            code, twin = self._called_another_way(step, code, twin, names)
        if (
            self._is_alike_in_the_mode(step, names)
            and not code.startswith("with ")
            and rng.random() < 0.1
        ):
            contexts.append("mode()")
        if contexts:
            code, twin = (f"with {', '.join(contexts)}: {text}" for text in (code, twin))
        if not self._keep(Line(code, twin, step.code)):
            return False
        self.sources.setdefault(written, set()).update(
            operands.values(), *(self.sources.get(name, ()) for name in operands.values())
        )
        return True

    def write(self, steps, count, attempts):
        drawn = self.rng.choices(steps, [step.weight for step in steps], k=attempts)
        list(itertools.islice(filter(self.attempt, drawn), count))


def generate(seed):
    writer = _Writer(seed)
    has_modules = writer.dtype.startswith("float") and writer.rng.random() < 0.15
    writer.write(STEPS, writer.rng.randint(3, 6) // (1 + has_modules), attempts=14)
    if has_modules:
        writer.write(NEW_MODULES, 2, attempts=3)
        writer.write(MODULES, writer.rng.randint(2, 4), attempts=8)
    if writer.learning:
        writer.write(BACKWARD, 1, attempts=3)
        writer.write(AFTER_BACKWARD, writer.rng.randint(0, 3), attempts=5)
    if has_modules:
        writer.write(MODULES, 2, attempts=4)
    return Program(writer.lines, writer.states, writer.refused)
