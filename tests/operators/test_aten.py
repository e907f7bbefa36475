"""Every ATen operator with a sparse CPU kernel, on untidy and on invalid tensors.

The dispatcher gives the list, so the kernels that we leave to stock are on it. Each call is
compared with the same call on canonical tensors, in a forked child, so a crash is one more fault.

- Unsorted or repeated indices give the same elements, or an error.
- An invalid tensor gives an error. A call that follows no index may instead pass the flaw on, or
  return what it does for the valid tensor.
"""

import functools
import itertools
import math

import pytest
import torch

from torchsparsefix import ops

from ..support.isolation import Death, isolated
from ..support.samples import (
    BSC,
    BSR,
    COO,
    CSC,
    FORMS,
    arrays,
    block_of,
    dense_of,
    dense_sample,
    rebuilt,
    seeded,
    sparse_sample,
)
from . import aten_samples
from .aten_samples import COUNT_REPEATS, ENLARGE, EXEMPT, UNSPECIFIED, Operand
from .grid import copy_of, is_sparse, leaves

OVERLOADS = aten_samples.overloads()
FAR = 1 << 40
# An unsorted row stays stock's view, with stock's flag, since programs write through it.
KEEP_STOCKS_FLAG = {("select", "unsorted")}


def _set(array, position, value):
    def spoil(stored):
        stored[array].view(-1)[position] = value

    return spoil


def _drop_values(beyond):
    """Keep one value. What lies beyond it in memory shows whether a kernel reads on."""

    def spoil(stored):
        batch_dim, values = stored[0].dim() - 1, stored[-1]
        stored[-1] = values.narrow(batch_dim, 0, 1)
        values.narrow(batch_dim, 1, values.shape[batch_dim] - 1).fill_(beyond)

    return spoil


# Each changes a list of arrays in place. The first array is COO's indices or the pointers.
COO_FLAWS = {
    "a far row": _set(0, 1, FAR),
    "a far column": _set(0, -1, FAR),
    "a column just outside": _set(0, -1, 6),
    "a negative row": _set(0, 0, -1),
}
COMPRESSED_FLAWS = {
    "a far index": _set(1, -1, FAR),
    "an index just outside": _set(1, -1, 6),
    "a negative index": _set(1, 0, -1),
    "a far pointer": _set(0, 1, FAR),
    "a far last pointer": _set(0, -1, FAR),
    "a negative pointer": _set(0, 1, -FAR),
    "too few values": _drop_values(0),
}
OTHER_FLAWS = {"too few values, before ones": _drop_values(1)}


def _form_for(form, shape):
    if shape[-1] == 2:  # the parts of complex numbers
        form = form._replace(dense_dim=1)
    has_entries_to_spoil = math.prod(shape[: len(shape) - form.dense_dim]) >= 6
    return form if form.holds(shape) and has_entries_to_spoil else FORMS[0]


def _nearly_full(rng, form, shape, dtype, pattern):
    """Return a matrix that random values make invertible. Each of its lines runs backwards."""
    full = sparse_sample(rng, form, shape, dtype, "full", []).tensor
    *indices, values = arrays(full)
    minors = indices[0][-1] if form.layout is COO else indices[1]
    minors.copy_(minors.max() - minors)
    if pattern == "repeated" and not form.dense_dim:
        minors[0] = minors[1]
    if form.layout is COO:
        return torch.sparse_coo_tensor(*indices, values, shape)
    return full


@functools.cache
def _tensor(form, shape, dtype, slot, is_invertible, pattern):
    """Return an operand. "canonical unsorted" has the elements of "unsorted", and so on."""
    if pattern.startswith("canonical "):
        untidy = pattern.removeprefix("canonical ")
        return ops.coalesce(_tensor(form, shape, dtype, slot, is_invertible, untidy))
    rng = seeded(form, shape, slot)
    if form is None:
        tensor = dense_sample(rng, shape, dtype, []).tensor
    elif is_invertible:
        tensor = _nearly_full(rng, _form_for(form, shape), shape, dtype, pattern)
    else:
        form = _form_for(form, shape)
        tensor = sparse_sample(rng, form, shape, dtype, pattern, []).tensor
    values = arrays(tensor)[-1]
    if dtype.is_floating_point:  # distinct, and inside the domain of most functions
        values.copy_(
            torch.tensor([rng.uniform(-0.3, 0.3) for _ in values.flatten()]).view_as(values)
        )
    return tensor


def _is_valid(tensor):
    *index, values = arrays(tensor)
    if tensor.layout is COO:
        positions = [tuple(x) for x in index[0].t().tolist()]
        is_inside = all(
            0 <= i < n for x in positions for i, n in zip(x, tensor.shape, strict=False)
        )
        return is_inside and len(values) == len(positions)
    pointers, indices = index
    if tensor.layout in (BSR, BSC) and values.dim() < indices.dim() + 2:
        return False
    minor = 0 if tensor.layout in (CSC, BSC) else 1
    bound = tensor.shape[pointers.dim() - 1 + minor] // (block_of(tensor) or (1, 1))[minor]
    return (
        values.shape[: indices.dim()] == indices.shape
        and bool(((indices >= 0) & (indices < bound)).all() and (pointers.diff() >= 0).all())
        and bool((pointers[..., 0] == 0).all() and (pointers[..., -1] == indices.shape[-1]).all())
    )


def _has_false_flag(tensor):
    if tensor.layout is not COO or not tensor.is_coalesced():
        return False
    positions = [tuple(x) for x in tensor._indices().t().tolist()]
    return positions != sorted(set(positions))


def _call(overload, sample, form, pattern, flawed=None, flaw=None):
    """Return the list of a call's results, or None if it raises."""
    slots = itertools.count()

    def build(value):
        if isinstance(value, list):
            return list(map(build, value))
        if not isinstance(value, Operand):
            return value
        slot = next(slots)
        if value.is_out:
            return _destination(overload, form if value.is_sparse else None)
        given = (form, pattern) if value.is_sparse else (None, "")
        tensor = copy_of(
            _tensor(given[0], value.shape, value.dtype, slot, value.is_invertible, given[1])
        )
        if slot == flawed:
            stored = arrays(tensor)
            (COO_FLAWS if tensor.layout is COO else COMPRESSED_FLAWS | OTHER_FLAWS)[flaw](stored)
            tensor = rebuilt(tensor, *stored)
        return tensor

    arguments = {name: build(value) for name, value in sample.items()}
    positional = []
    for parameter in overload._schema.arguments:
        if parameter.kwarg_only or parameter.name not in arguments:
            break
        positional.append(arguments.pop(parameter.name))
    try:
        return leaves(overload(*positional, **arguments))
    except (RuntimeError, IndexError, ValueError, TypeError):
        return None


def _destination(overload, form):
    name = str(overload).split(".")[1]
    is_boolean = name.startswith(("is", "signbit"))
    dtype = torch.bool if is_boolean else torch.int64 if "bitwise" in name else torch.float64
    dtype = torch.complex128 if "conj" in name else dtype
    if form is None:
        return torch.empty(0, dtype=dtype)
    return sparse_sample(seeded(), form, (6, 6), dtype, "empty", []).tensor


def _elements(results):
    return [dense_of(x) if isinstance(x, torch.Tensor) else torch.tensor(x or 0) for x in results]


def _agree(got, want):
    return len(got) == len(want) and all(
        a.shape == b.shape and a.dtype == b.dtype and torch.allclose(a, b, equal_nan=True)
        for a, b in zip(_elements(got), _elements(want), strict=True)
    )


def _untidy_faults(base, overload, sample, form):
    for pattern in ("unsorted", "repeated"):
        if (got := _call(overload, sample, form, pattern)) is None:
            continue
        want = _call(overload, sample, form, f"canonical {pattern}")
        is_compared = base not in UNSPECIFIED and (
            pattern == "unsorted" or base not in COUNT_REPEATS
        )
        if not all(map(_is_valid, filter(is_sparse, got))):
            yield f"{pattern} indices give an invalid tensor"
        elif (base, pattern) not in KEEP_STOCKS_FLAG and any(
            map(_has_false_flag, filter(is_sparse, got))
        ):
            yield f"{pattern} indices give a false is_coalesced flag"
        elif is_compared and want is not None and not _agree(got, want):
            yield f"{pattern} indices give other elements"


def _invalid_faults(base, overload, sample, form, want):
    for slot, operand in enumerate(aten_samples.operands(sample.values())):
        if operand.is_out or not operand.is_sparse:
            continue
        is_coo = _form_for(form, operand.shape).layout is COO
        for flaw in COO_FLAWS if is_coo else COMPRESSED_FLAWS:
            got = _call(overload, sample, form, "canonical unsorted", slot, flaw)
            if got is None or not all(map(_is_valid, filter(is_sparse, got))):
                continue
            right = want
            if flaw == "too few values":  # `sum`, for one, may go by the values alone
                right = _call(overload, sample, form, "canonical unsorted", slot, *OTHER_FLAWS)
            if base not in {*UNSPECIFIED, *ENLARGE} and not _agree(got, right):
                yield f"{flaw} in operand {slot} goes unnoticed"


def _faults(trial):
    """List what is wrong, or return None if the call is refused for canonical tensors too."""
    base, overload, sample, form = trial
    want = _call(overload, sample, form, "canonical unsorted")
    faults = list(_untidy_faults(*trial))
    if want is None:
        return faults or None
    if not all(map(_is_valid, filter(is_sparse, want))):
        return ["canonical tensors give an invalid one"]
    return faults + list(_invalid_faults(*trial, want))


def _assert_right_or_an_error(base):
    trials = [
        (base, overload, sample, form)
        for overload in OVERLOADS[base]
        for sample in aten_samples.samples(base, overload)
        for form in FORMS
    ]
    faults, served = [], set()
    for (_, overload, sample, form), found in zip(trials, isolated(_faults, trials), strict=True):
        found = [found.cause] if isinstance(found, Death) else found
        served |= {overload} if found is not None else set()
        faults += [f"{overload}({sample}) of {form}: {'; '.join(found)}"] if found else []
    assert not faults, "\n".join(faults)
    return served


@pytest.mark.sampled(24)
@pytest.mark.parametrize("base", [x for x in OVERLOADS if x not in EXEMPT])
def test_every_layout_gives_the_right_result_or_an_error(base):
    served = _assert_right_or_an_error(base)
    wanted = {x for x in OVERLOADS[base] if not any(y.is_out for y in x._schema.arguments)}
    assert served and wanted <= served, "give it a sample that works, in aten_samples.py"
