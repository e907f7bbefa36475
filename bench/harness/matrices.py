"""The matrices. A file gives only its pattern: all values are random and positive.

Sums of positive terms do not cancel, so every element of a result can be held to a tight relative
tolerance.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from examples.gcn import BadInput, read_matrix


def positive(*shape: int, device: torch.device | str = "cpu") -> Tensor:
    return torch.empty(shape, device=device).uniform_(0.5, 1.5)


@dataclass(frozen=True)
class Matrix:
    """Sorted, unique entries in dense arrays."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]

    @staticmethod
    def of(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> "Matrix":
        keys = (rows * shape[1] + columns).unique()
        values = positive(len(keys), device=keys.device)
        return Matrix(keys // shape[1], keys % shape[1], values, shape)

    @staticmethod
    def of_dense(dense: Tensor) -> "Matrix":
        rows, columns = (index.contiguous() for index in dense.nonzero(as_tuple=True))
        return Matrix(rows, columns, dense[rows, columns], (dense.shape[0], dense.shape[1]))

    @property
    def entries(self) -> int:
        return len(self.values)

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def keys(self) -> Tensor:
        return self.rows * self.shape[1] + self.columns

    @property
    def pointers(self) -> Tensor:
        return torch.searchsorted(self.rows, torch.arange(self.shape[0] + 1, device=self.device))

    def to(self, device: str) -> "Matrix":
        rows, columns, values = (a.to(device) for a in (self.rows, self.columns, self.values))
        return Matrix(rows, columns, values, self.shape)

    def astype(self, dtype: torch.dtype) -> "Matrix":
        return replace(self, values=self.values.to(dtype))

    def transposed(self) -> "Matrix":
        order = self.columns.argsort(stable=True)
        return Matrix(self.columns[order], self.rows[order], self.values[order], self.shape[::-1])

    def head(self, cost: Tensor, limit: int) -> "Matrix":
        """The leading rows, one at least, whose costs add up to no more than `limit`."""
        count = max(int((cost.cumsum(0) <= limit).sum()), 1)
        end = int(self.pointers[count])
        shape = count, self.shape[1]
        return Matrix(self.rows[:end], self.columns[:end], self.values[:end], shape)

    def graph(self, limit: int | None = None) -> "Matrix":
        """A square matrix of the leading rows, up to `limit` entries. Columns wrap around."""
        head = self if limit is None else self.head(self.pointers.diff(), limit)
        nodes = head.shape[0]
        if head.shape[1] == nodes:
            return head
        return Matrix.of(head.rows, head.columns % nodes, (nodes, nodes))

    def with_loops(self) -> "Matrix":
        nodes = torch.arange(min(self.shape), device=self.device)
        rows, columns = torch.cat([self.rows, nodes]), torch.cat([self.columns, nodes])
        return Matrix.of(rows, columns, self.shape)

    def coo(self) -> Tensor:
        indices = torch.stack([self.rows, self.columns])
        return torch.sparse_coo_tensor(indices, self.values, self.shape, is_coalesced=True)

    def csr(self, index_dtype: torch.dtype = torch.int64) -> Tensor:
        pointers, columns = self.pointers.to(index_dtype), self.columns.to(index_dtype)
        return torch.sparse_csr_tensor(pointers, columns, self.values, self.shape)

    def bsr(self, side: int) -> Tensor:
        """Stock's own conversion takes time in proportion to the dense size."""
        rows, columns = self.rows // side, self.columns // side
        blocks = Matrix.of(rows, columns, (self.shape[0] // side, self.shape[1] // side))
        places = torch.searchsorted(blocks.keys, rows * blocks.shape[1] + columns)
        values = self.values.new_zeros(blocks.entries, side, side)
        values[places, self.rows % side, self.columns % side] = self.values
        return torch.sparse_bsr_tensor(blocks.pointers, blocks.columns, values, self.shape)


def uniform(nodes: int, per_row: int) -> Matrix:
    rows, columns = torch.randint(nodes, (2, nodes * per_row))
    return Matrix.of(rows, columns, (nodes, nodes))


def power_law(nodes: int, per_row: int) -> Matrix:
    """The node of rank r has a degree in proportion to r ** (-2/3); ranks are shuffled."""
    ranks = (torch.rand(2, nodes * per_row, dtype=torch.float64) ** 3 * nodes).long()
    rows, columns = torch.randperm(nodes)[ranks]
    return Matrix.of(rows, columns, (nodes, nodes))


def stencil(side: int) -> Matrix:
    """The five-point stencil on a square grid."""
    grid = torch.arange(side * side).view(side, side)
    first = torch.cat([grid[:, :-1].flatten(), grid[:-1].flatten()])
    second = torch.cat([grid[:, 1:].flatten(), grid[1:].flatten()])
    rows, columns = (
        torch.cat([grid.flatten(), a, b]) for a, b in ((first, second), (second, first))
    )
    return Matrix.of(rows, columns, (side * side, side * side))


def pruned(side: int) -> Matrix:
    rows, columns = (torch.rand(side, side) < 0.1).nonzero(as_tuple=True)
    return Matrix.of(rows, columns, (side, side))


def generated(scale: float) -> dict[str, Callable[[], Matrix]]:
    """From 0.4 to 2 million entries, times `scale`."""
    return {
        "power-law": lambda: power_law(round(100_000 * scale), 10),
        "uniform": lambda: uniform(round(80_000 * scale), 25),
        "stencil": lambda: stencil(round(350 * math.sqrt(scale))),
        "pruned": lambda: pruned(round(2048 * math.sqrt(scale))),
    }


def scattered(rows: int, columns: int, entries: int) -> Matrix:
    """Exactly so many entries, at random positions."""
    keys = torch.empty(0, dtype=torch.int64)
    while len(keys) < entries:
        keys = torch.cat([keys, torch.randint(rows * columns, (entries - len(keys),))]).unique()
    return Matrix.of(keys // columns, keys % columns, (rows, columns))


def lookups(batch: int, table_rows: int) -> Matrix:
    """One entry in each row."""
    return Matrix.of(torch.arange(batch), torch.randint(table_rows, (batch,)), (batch, table_rows))


def molecules(count: int, atoms: int) -> Matrix:
    """A batch of graphs, each a chain with two more bonds that close rings."""
    chain = torch.stack([torch.arange(atoms - 1), torch.arange(1, atoms)])
    rings = torch.randint(atoms - 5, (count, 1, 2)) + torch.tensor([[0], [5]])
    bonds = torch.cat([chain.expand(count, 2, -1), rings], 2)
    ends = (bonds + atoms * torch.arange(count)[:, None, None]).transpose(0, 1).flatten(1)
    return Matrix.of(ends.flatten(), ends.flip(0).flatten(), (count * atoms, count * atoms))


# The inputs of single rows. NAME-sized has the size of the file NAME, and stands in for it.
SMALL: dict[str, Callable[[], Matrix]] = {
    "fb15k237-sized": lambda: power_law(14_505, 15),
    "molecules": lambda: molecules(64, 25),
    "pubmed-sized": lambda: scattered(19_717, 19_717, 88_651),
    "batch-256": lambda: lookups(256, 50_000),
}


def tiny() -> Matrix:
    return uniform(16, 3)


def read(path: Path) -> Matrix:
    matrix = read_matrix(path)
    rows, columns = matrix.indices()
    return Matrix.of(rows, columns, (matrix.shape[0], matrix.shape[1]))


def find(paths: Iterable[Path]) -> tuple[dict[str, Path], dict[str, tuple[Path, Path, Path]]]:
    """The matrices among files and folders, and the graphs among them that a GCN can train on.

    Such a graph NAME.mtx has NAME_features.mtx and NAME_labels.txt beside it.
    """
    matrices: dict[str, Path] = {}
    graphs = {}
    for path in paths:
        files = [path] if path.is_file() else sorted([*path.glob("*.mtx"), *path.glob("*.mtx.gz")])
        if not files:
            raise BadInput(f"{path} is neither a file nor a folder with .mtx or .mtx.gz files")
        for file in files:
            name, dot, suffix = file.name.partition(".mtx")
            if path.is_dir() and name.endswith("_features"):
                continue
            if name in {*generated(1), *SMALL} or not matrices.setdefault(name, file).samefile(
                file
            ):
                raise BadInput(f"two matrices are called {name}: rename {file}")
            features = file.with_name(f"{name}_features{dot}{suffix}")
            labels = file.with_name(f"{name}_labels.txt")
            if features.is_file() and labels.is_file():
                graphs[name] = file, features, labels
    return matrices, graphs
