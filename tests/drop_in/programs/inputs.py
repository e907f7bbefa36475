"""Lines that construct tensors. A program has one length of side, so most operands fit each other.

Values are small multiples of a power of two. Most arithmetic on them is exact in any order.
"""

import bisect

from .world import Line

SMALL, LARGE = 4, 192  # the larger has enough entries to leave every fast path
FORMS = ["coo", "coo", "coo", "hybrid", "csr", "csr", "csr", "csc", "bsr"]
DTYPES = [*["float64"] * 5, *["float32"] * 3, "complex128", "int64"]

_ORDERS = ["sorted", "sorted", "sorted", "unsorted", "unsorted", "repeated"]
_STORAGES = ["plain", "plain", "plain", "numpy", "strided", "held"]
_INDEX_DTYPES = [*[("int64", "int64")] * 6, *[("int32", "int32")] * 3, ("int32", "int64")]


def _numbers(rng, dtype, *shape):
    if shape:
        return [_numbers(rng, dtype, *shape[1:]) for _ in range(shape[0])]
    number = rng.choice((-1, 1, 1)) * rng.randint(1, 12)
    if dtype == "int64":
        return number
    return complex(number / 4, rng.randint(-4, 4) / 2) if "complex" in dtype else number / 4


def _array(numbers, dtype, storage="plain"):
    if storage == "numpy":
        return f"torch.from_numpy(np.array({numbers}, np.{dtype}))"
    code = f"torch.tensor({numbers}, dtype=torch.{dtype})"
    return code + ".repeat_interleave(2, 0)[::2]" * (storage == "strided")


def dense(rng, side, name, dtype, dims, learnable):
    code = _array(_numbers(rng, dtype, *[side] * dims), dtype)
    code = f"{name} = {code}" + ".requires_grad_()" * learnable
    if learnable and rng.random() < 0.5:  # an activation, which may be updated in place
        code = code.replace(name, f"{name}_leaf") + f"; {name} = {name}_leaf * 1"
    return Line(code, code)


def _positions(rng, side, form, order):
    """Pairs of a major and a minor index, sorted by the major one unless the form is COO."""
    side = side // 2 if form == "bsr" else side
    every = [(i, j) for i in range(side) for j in range(1 if form == "hybrid" else side)]
    count = rng.randint(1, min(len(every), 9)) if side == SMALL else len(every) // 2
    found = rng.sample(every, count if rng.random() < 0.96 else 0)
    if order == "sorted":
        return sorted(found)
    if order == "repeated":
        found += found[:2]
    return found if form in ("coo", "hybrid") else sorted(found, key=lambda pair: pair[0])


def _elements(side, form, positions):
    """The row-major position of each stored element, in the order of the values."""
    if form == "hybrid":
        return [i * side + j for i, _ in positions for j in range(side)]
    if form == "bsr":
        block = 0, 1, side, side + 1
        return [2 * (i * side + j) + offset for i, j in positions for offset in block]
    return [j * side + i if form == "csc" else i * side + j for i, j in positions]


def _constructor(rng, side, form, positions, order, storage, values):
    majors, minors = [i for i, _ in positions], [j for _, j in positions]
    storage = "numpy" if storage == "numpy" else "plain"
    if form in ("coo", "hybrid"):
        indices = _array([majors, minors] if form == "coo" else [majors], "int64", storage)
        flag = ", is_coalesced=True" * (order == "sorted" and rng.random() < 0.85)
        return f"torch.sparse_coo_tensor({indices}, {values}, {side, side}{flag})"
    count = side // 2 if form == "bsr" else side
    pointers = [bisect.bisect_left(majors, end) for end in range(count + 1)]
    arrays = map(_array, (pointers, minors), rng.choice(_INDEX_DTYPES), [storage] * 2)
    return f"torch.sparse_{form}_tensor({', '.join(arrays)}, {values}, {side, side})"


def _on_a_diagonal(rng, side, name, dtype, form):
    """Values that are a view of a live dense matrix, so that the twin can share memory too."""
    base = f"{name}_base = torch.diag({_array(_numbers(rng, dtype, side), dtype)})"
    positions = [(i, i) for i in range(side)]
    code = _constructor(rng, side, form, positions, "sorted", "plain", f"{name}_base.diagonal()")
    return Line(f"{base}; {name} = {code}", f"{base}; {name} = {name}_base.detach()")


def sparse(rng, side, name, dtype, form, learnable):
    if form in ("coo", "csr", "csc") and not learnable and rng.random() < 0.08:
        return _on_a_diagonal(rng, side, name, dtype, form)
    order, storage = rng.choice(_ORDERS), rng.choice(_STORAGES)
    positions = _positions(rng, side, form, order)
    shape = len(positions), *{"hybrid": (side,), "bsr": (2, 2)}.get(form, ())
    values = _array(_numbers(rng, dtype, *shape), dtype, storage)
    values += f".reshape({shape})" * (not positions)
    before, after = "", ".requires_grad_()" * learnable
    if storage == "held":  # the program keeps the values, and learns through them
        before, after, values = f"{name}_values = {values}{after}; ", "", f"{name}_values"
    twin = (
        f"torch.zeros({side * side}, dtype=torch.{dtype})"
        f".index_add({0}, {_array(_elements(side, form, positions), 'int64')}, {values}.flatten())"
        f".view({side}, {side}).clone()"
    )
    code = _constructor(rng, side, form, positions, order, storage, values)
    return Line(*(f"{before}{name} = {text}{after}" for text in (code, twin)))
