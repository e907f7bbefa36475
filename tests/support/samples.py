"""Sparse tensors built from raw arrays, each with a dense oracle that uses no sparse operator."""

import itertools
import math
import random
from typing import NamedTuple

import torch

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
BSR, BSC = torch.sparse_bsr, torch.sparse_bsc

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, torch.complex64, torch.complex128]
PATTERNS = ["empty", "single", "sorted", "unflagged", "full", "unsorted", "repeated"]
STORAGES = ["int32", "strided", "offset", "expanded", "conj", "neg", "strided indices"]


class Form(NamedTuple):
    layout: torch.layout
    block: tuple = ()
    dense_dim: int = 0

    def __str__(self):
        block = "x".join(map(str, self.block))
        return f"{str(self.layout)[-3:]}{block}{'+dense' * self.dense_dim}"

    def holds(self, shape):
        sparse = shape[: len(shape) - self.dense_dim]
        if len(shape) < self.dense_dim + (0 if self.layout is COO else 2):
            return False
        return all(size % edge == 0 for size, edge in zip(sparse[-2:], self.block, strict=False))


PLAIN_FORMS = [Form(COO), Form(CSR), Form(CSC), Form(BSR, (2, 2)), Form(BSC, (2, 3))]
FORMS = [
    *PLAIN_FORMS,
    Form(BSR, (1, 3)),
    Form(COO, (), 1),
    Form(CSR, (), 1),
    Form(BSC, (2, 1), 1),
]


class Sample(NamedTuple):
    tensor: torch.Tensor
    dense: torch.Tensor
    stored: torch.Tensor  # which elements are stored
    description: str


def wide(tensor):
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def numbers(rng, shape, dtype):
    """Small enough for exact floating-point results, and large enough for int8 to wrap."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    if dtype is torch.bool:
        return torch.rand(shape, generator=generator) < 0.7
    limit = 100 if dtype in (torch.int8, torch.uint8) else 3
    values = torch.randint(-limit, limit + 1, (2, *shape), generator=generator)
    return (values[0] + 1j * values[1] if dtype.is_complex else values[0]).to(dtype).clone()


def stored_as(array, storage):
    """A view with the same elements, unless it is to be expanded from its first one."""
    if "conj" in storage and array.is_complex():
        array = array.conj_physical()
    if "neg" in storage and array.dtype is not torch.bool:
        array = -array
    if "strided" in storage and array.dim():
        array = torch.stack([array.permute(*reversed(range(array.dim())))] * 2, -1)[..., 1]
        array = array.permute(*reversed(range(array.dim())))
    elif "offset" in storage:
        array = torch.cat([array.new_ones(3), array.flatten(), array.new_ones(2)])[3:-2].view(
            array.shape
        )
    if "expanded" in storage and array.dim():
        array = array[..., :1].expand(array.shape) if array.shape[-1] else array
    if "neg" in storage and array.dtype is not torch.bool:
        array = torch._neg_view(array)
    return array.conj() if "conj" in storage else array


def some_storage(rng):
    return [name for name in STORAGES if rng.random() < (0.5 if name == "int32" else 0.15)]


def dense_sample(rng, shape, dtype, storage=None, device="cpu"):
    storage = some_storage(rng) if storage is None else storage
    tensor = stored_as(numbers(rng, shape, dtype).to(device), storage)
    oracle = tensor.resolve_conj().resolve_neg().cpu().clone().contiguous()
    description = f"dense {shape} {dtype} {storage}"
    return Sample(tensor, oracle, torch.ones(shape, dtype=torch.bool), description)


def _positions(rng, grid, pattern):
    every = list(itertools.product(*map(range, grid)))
    count = {"empty": 0, "single": 1, "full": len(every)}.get(pattern, (len(every) + 2) // 3)
    chosen = rng.sample(every, min(count, len(every)))
    if pattern == "repeated":
        chosen += rng.choices(chosen, k=(len(chosen) + 1) // 2)
    return chosen if pattern in ("unsorted", "repeated") else sorted(chosen)


def sparse_sample(rng, form, shape, dtype, pattern=None, storage=None, device="cpu"):
    pattern = pattern or rng.choice(PATTERNS)
    storage = some_storage(rng) if storage is None else storage
    sparse_dim = len(shape) - form.dense_dim
    index_storage = ["strided"] if "strided indices" in storage else set(storage) & {"offset"}
    if form.layout is COO:
        positions = _positions(rng, shape[:sparse_dim], pattern)
        indices = torch.tensor(positions, dtype=torch.int64).view(len(positions), sparse_dim)
        indices = stored_as(indices.t().contiguous().to(device), index_storage)
        values = numbers(rng, (len(positions), *shape[sparse_dim:]), dtype)
        tensor = torch.sparse_coo_tensor(
            indices,
            stored_as(values.to(device), storage),
            shape,
            is_coalesced=pattern in ("empty", "single", "sorted", "full"),
            check_invariants=False,
        )
    else:
        batch, block = shape[: sparse_dim - 2], form.block or (1, 1)
        grid = [size // edge for size, edge in zip(shape[len(batch) :], block, strict=False)]
        grid = grid[::-1] if form.layout in (CSC, BSC) else grid
        each = [
            sorted(_positions(rng, grid, pattern), key=lambda position: position[0])
            for _ in range(math.prod(batch))
        ]
        count = len(each[0]) if each else 0
        pointers = [[sum(p[0] < line for p in one) for line in range(grid[0] + 1)] for one in each]
        index_dtype = torch.int32 if "int32" in storage else torch.int64
        pointers, indices = (
            stored_as(
                torch.tensor(data, dtype=index_dtype, device=device).view(*batch, length),
                index_storage,
            )
            for data, length in (
                (pointers, grid[0] + 1),
                ([[p[1] for p in one] for one in each], count),
            )
        )
        values = numbers(rng, (*batch, count, *form.block, *shape[sparse_dim:]), dtype)
        values = stored_as(values.to(device), storage)
        tensor = torch.sparse_compressed_tensor(
            pointers, indices, values, shape, layout=form.layout, check_invariants=False
        )
    return Sample(tensor, *decode(tensor), f"{form} {shape} {dtype} {pattern} {storage}")


def arrays(tensor):
    """Everything that a tensor stores, values last."""
    tensor = tensor.detach()
    if tensor.layout is torch.strided:
        return [tensor]
    if tensor.layout is COO:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (CSR, BSR):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def rebuilt(like, *new_arrays):
    """A tensor with the layout, shape and flag of `like`, on other arrays."""
    if like.layout is COO:
        return torch.sparse_coo_tensor(*new_arrays, like.shape, is_coalesced=like.is_coalesced())
    return torch.sparse_compressed_tensor(*new_arrays, like.shape, layout=like.layout)


def block_of(tensor):
    batch_dim = tensor.dim() - tensor.dense_dim() - 2
    blocked = tensor.layout in (BSR, BSC)
    return tuple(arrays(tensor)[2].shape[batch_dim + 1 : batch_dim + 3]) if blocked else ()


def entries(tensor):
    """The coordinates (elements x sparse dimensions) and the value of every stored element."""
    *index, values = (array.cpu() for array in arrays(tensor))
    if tensor.layout is COO:
        return index[0].t(), values
    (pointers, indices), (height, width) = index, block_of(tensor) or (1, 1)
    coords = []
    for batch in itertools.product(*map(range, indices.shape[:-1])):
        across = indices[batch].tolist()
        for line, (start, end) in enumerate(itertools.pairwise(pointers[batch].tolist())):
            for other in across[start:end]:
                row, col = (line, other) if tensor.layout in (CSR, BSR) else (other, line)
                for i, j in itertools.product(range(height), range(width)):
                    coords.append((*batch, row * height + i, col * width + j))
    sparse_dim = tensor.dim() - tensor.dense_dim()
    coords = torch.tensor(coords, dtype=torch.int64).view(len(coords), sparse_dim)
    return coords, values.reshape(len(coords), *tensor.shape[sparse_dim:])


def decode(tensor):
    """The dense tensor, and which of its elements are stored."""
    coords, values = entries(tensor)
    where = (coords.new_zeros(len(coords)), *coords.t())
    values = wide(values).resolve_conj().resolve_neg()
    dense = values.new_zeros(1, *tensor.shape).index_put_(where, values, accumulate=True)
    stored = torch.zeros(1, *tensor.shape, dtype=torch.bool)
    stored[where] = True
    return dense[0].to(tensor.dtype), stored[0]


def dense_of(tensor):
    return tensor.detach().cpu() if tensor.layout is torch.strided else decode(tensor)[0]


def seeded(*labels):
    return random.Random(" ".join(map(str, labels)))


def assert_equal(got, want):
    torch.testing.assert_close(dense_of(got), want.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_canonical(tensor):
    """Sorted, unique and of exact length, by PyTorch's own checker."""
    *index, values = (array.cpu() for array in arrays(tensor))
    if tensor.layout is COO:
        assert tensor.is_coalesced()
        positions = [tuple(position) for position in index[0].t().tolist()]
        assert positions == sorted(set(positions))
        torch.sparse_coo_tensor(*index, values, tensor.shape, check_invariants=True)
    else:
        torch.sparse_compressed_tensor(
            *index, values, tensor.shape, layout=tensor.layout, check_invariants=True
        )


def assert_stores(tensor, elements):
    """`tensor` has exactly the entries that cover `elements`, apart from a batch's padding."""
    stored = decode(tensor)[1]
    if tensor.numel() == 0:
        return
    if tensor.dense_dim():
        sparse_dim = tensor.dim() - tensor.dense_dim()
        stored, elements = (x.flatten(sparse_dim).any(-1) for x in (stored, elements))
    if block := block_of(tensor):
        stored, elements = (
            x.unflatten(-1, (-1, block[1])).any(-1).unflatten(-2, (-1, block[0])).any(-2)
            for x in (stored, elements)
        )
    if tensor.layout is COO or stored.dim() == 2:
        assert torch.equal(stored, elements)
    else:
        assert not (elements & ~stored).any()
        assert (stored.sum((-2, -1)) == elements.sum((-2, -1)).max()).all()
