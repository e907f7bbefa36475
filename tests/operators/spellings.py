"""Every way to call an operator, made from its record."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from torchsparsefix import ops, sparse_mode
from torchsparsefix._dispatch.mode import NAMESAKES


class Spelling(NamedTuple):
    name: str
    kind: str  # "plain", "in place", "out", "mode" or "direct"
    call: Callable
    accepts: Callable = lambda args, options: True


# By operator: makes a spelling take its row's cases, or returns None to leave it out.
ADAPTERS = {}


def _overload(namespace, name):
    base, _, suffix = name.partition(".")
    return getattr(getattr(namespace, base), suffix or "default")


def _by_schema(namespace, name, kind):
    overload = _overload(namespace, name)
    parameters = [x for x in overload._schema.arguments if x.name != "out"]
    positional = [x for x in parameters if not x.kwarg_only]

    def accepts(args, options):
        required = sum(not x.has_default_value() for x in positional)
        return (
            required <= len(args) <= len(positional)
            and options.keys() <= {x.name for x in parameters if x.kwarg_only}
            and all(
                x.name in options for x in parameters if x.kwarg_only and not x.has_default_value()
            )
            and all(
                isinstance(arg, torch.Tensor) == (str(x.type) in ("Tensor", "Optional[Tensor]"))
                and (type(arg), str(x.type)) not in ((list, "int"), (int, "Optional[List[int]]"))
                for arg, x in zip(args, positional, strict=False)
            )
        )

    return Spelling(str(overload), kind, overload, accepts)


def _in_the_mode(owner, name):
    def accepts(args, options):
        takes_numbers = name.startswith("__") or isinstance(args[0], torch.Tensor)
        is_method = owner is torch.Tensor
        return (
            takes_numbers
            and not (name.startswith("__") and options)
            and (isinstance(args[0], torch.Tensor) or not is_method)
        )

    call = sparse_mode()(getattr(owner, name))
    return Spelling(f"{owner.__name__}.{name} in the mode", "mode", call, accepts)


def spellings(operator):
    aten = torch.ops.aten
    found = [_by_schema(aten, name, "plain") for name in operator.aten]
    found += [_by_schema(aten, name, "in place") for name in operator.in_place]
    found += [_by_schema(aten, name, "out") for name in operator.out]
    found += [
        _in_the_mode(owner, name)
        for name in operator.mode
        for owner in (torch, torch.Tensor, F, torch.linalg)
        if hasattr(owner, name) and (owner is torch.Tensor or not name.startswith("__"))
        if getattr(owner, name) not in NAMESAKES
    ]
    names = [schema.partition("(")[0] for schema in operator.schemas]
    found += [_by_schema(torch.ops.sparsefix, name, "direct") for name in names]
    if operator.name in ops.__all__:
        found.append(Spelling(f"ops.{operator.name}", "direct", getattr(ops, operator.name)))
    return list(filter(None, map(ADAPTERS.get(operator.name, lambda x: x), found)))


def outside_the_mode(spelling):
    """Turn one of the mode's spellings into the plain call of the same function."""
    if not hasattr(spelling.call, "__wrapped__") or spelling.kind != "mode":
        return spelling
    name = spelling.name.removesuffix(" in the mode")
    return spelling._replace(name=name, call=spelling.call.__wrapped__)
