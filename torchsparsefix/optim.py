"""Optimizers for a model with sparse gradients: one of them trains all of its parameters.

Each takes the arguments of its namesake in `torch.optim`, which it subclasses.

- A dense gradient gets torch.optim's update.
- A sparse gradient updates the rows that it touches and no others, their moments and weight decay
  included. On the CPU that is one threaded pass, whose work follows the ids and not the table.
- A sparse parameter is trained at its stored entries.
"""

import functools as _functools
import math as _math
from typing import Any as _Any

import torch as _torch
from torch import Tensor as _Tensor

from ._optim import optimizer as _optimizer
from ._optim import rows as _rows
from ._optim.optimizer import Group as _Group
from ._optim.optimizer import Plan as _Plan

__all__ = ["SGD", "Adagrad", "Adam", "AdamW"]


class SGD(_optimizer.SparseSteps, _torch.optim.SGD):
    """Descend the gradient. A row's momentum advances only in the steps that touch that row.

    Args:
        params, lr, momentum, weight_decay and the rest: as in `torch.optim.SGD`.

    Raises:
        RuntimeError: From `step`, before any weight changes, if a sparse gradient has an invalid
            index or is in a group with ``differentiable=True``.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    >>> optimizer = torchsparsefix.optim.SGD(table.parameters(), lr=0.25, weight_decay=1.0)
    >>> table(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> table.weight.flatten().tolist()
    [1.0, 0.5, 1.0]
    """

    def _plan(self, group: _Group, p: _Tensor, weights: _Tensor) -> _Plan:
        rate, decay = float(group["lr"]), float(group["weight_decay"])
        if not group["momentum"]:
            return _rows.SGD, [], _rows.Step(rate, decay=decay)
        state = self.state[p]
        is_first = state.get("momentum_buffer") is None  # which torch.optim does not dampen
        added = 1.0 if is_first else 1.0 - group["dampening"]
        return (
            _rows.NESTEROV if group["nesterov"] else _rows.SGD,
            [_optimizer.moment(state, "momentum_buffer", weights)],
            _rows.Step(rate, decay=decay, first_kept=group["momentum"], first_added=added),
        )


class Adagrad(_optimizer.SparseSteps, _torch.optim.Adagrad):
    """Scale each weight's step by its past gradients, with weight decay for sparse ones too.

    Args:
        params, lr, lr_decay, weight_decay and the rest: as in `torch.optim.Adagrad`.

    Raises:
        RuntimeError: From `step`, before any weight changes, if a sparse gradient has an invalid
            index or is in a group with ``differentiable=True``.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    >>> optimizer = torchsparsefix.optim.Adagrad(table.parameters(), lr=0.25)
    >>> table(torch.tensor([1, 1])).sum().backward()
    >>> optimizer.step()
    >>> table.weight.flatten().tolist()
    [1.0, 0.75, 1.0]
    """

    @_functools.wraps(_torch.optim.Adagrad.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, params: _Any, *args: _Any, **options: _Any) -> None:
        # torch.optim's constructor makes every parameter's sum. It cannot for a sparse parameter,
        # and ours is faster to update for a table, so the groups hold those back until it is done.
        self._held_back: list[tuple[_Group, list[_Tensor]]] = []
        super().__init__(params, *args, **options)
        members = [set(parameters) for _, parameters in self._held_back]
        if sum(map(len, members)) > len(set().union(*members)):
            raise ValueError("some parameters appear in more than one parameter group")
        for group, parameters in self._held_back:
            group["params"] = parameters
            for p in filter(_rows.may_be_a_table, parameters):
                _optimizer.count_steps(self.state[p], group, p, 0)
                self._sum(p, p)
        del self._held_back

    def add_param_group(self, param_group: _Group) -> None:
        """Add a group of parameters with options of their own, as in torch.optim."""
        super().add_param_group(param_group)
        if hasattr(self, "_held_back"):
            parameters = param_group["params"]
            self._held_back.append((param_group, parameters))
            dense = (p for p in parameters if p.layout is _torch.strided)
            param_group["params"] = [p for p in dense if not _rows.may_be_a_table(p)]

    def _sum(self, p: _Tensor, weights: _Tensor) -> _Tensor:
        initial = self.defaults["initial_accumulator_value"]
        return _optimizer.moment(self.state[p], "sum", weights, initial)

    def _plan(self, group: _Group, p: _Tensor, weights: _Tensor) -> _Plan:
        total, count = self._sum(p, weights), _optimizer.count_steps(self.state[p], group, weights)
        rate = float(group["lr"]) / (1 + (count - 1) * group["lr_decay"])
        step = _rows.Step(rate, decay=group["weight_decay"], epsilon=group["eps"])
        return _rows.ADAGRAD, [total], step


class _AdamSteps(_optimizer.SparseSteps):
    def _plan(self, group: _Group, p: _Tensor, weights: _Tensor) -> _Plan:
        state = self.state[p]
        names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + bool(group["amsgrad"])]
        moments = [_optimizer.moment(state, name, weights) for name in names]
        count = _optimizer.count_steps(state, group, weights)
        rate, decay = float(group["lr"]), group["weight_decay"]
        first, second = map(float, group["betas"])
        is_decoupled, correction = group["decoupled_weight_decay"], _math.sqrt(1 - second**count)
        step = _rows.Step(
            rate * correction / (1 - first**count),
            decay=0.0 if is_decoupled else decay,
            shrink=1 - rate * decay if is_decoupled else 1.0,
            first_kept=first,
            first_added=1 - first,
            second_kept=second,
            second_added=1 - second,
            # A table follows `SparseAdam`, which adds `eps` before it corrects the bias. The values
            # of a sparse parameter follow `Adam`, which adds it after.
            epsilon=group["eps"] * (1 if weights is p else correction),
        )
        return _rows.ADAM, moments, step


class Adam(_AdamSteps, _torch.optim.Adam):
    """Take Adam's steps. For a sparse gradient and no weight decay, they are `SparseAdam`'s.

    Args:
        params, lr, betas, weight_decay and the rest: as in `torch.optim.Adam`.

    Raises:
        RuntimeError: From `step`, before any weight changes, if a sparse gradient has an invalid
            index or is in a group with ``capturable=True`` or ``differentiable=True``.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    >>> optimizer = torchsparsefix.optim.Adam(table.parameters(), lr=0.25)
    >>> table(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> table.weight.detach().flatten()
    tensor([1.0000, 0.7500, 1.0000])
    """


class AdamW(_AdamSteps, _torch.optim.AdamW):
    """Take Adam's steps with decoupled weight decay, which shrinks only the rows that are touched.

    Args:
        params, lr, betas, weight_decay and the rest: as in `torch.optim.AdamW`.

    Raises:
        RuntimeError: From `step`, as for `Adam`.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    >>> optimizer = torchsparsefix.optim.AdamW(table.parameters(), lr=0.25, weight_decay=1.0)
    >>> table(torch.tensor([1])).sum().backward()
    >>> optimizer.step()
    >>> table.weight.detach().flatten()
    tensor([1.0000, 0.5000, 1.0000])
    """
