"""Calls on one matrix, written for any size. Each has its dense twin in the same code."""

import torch
import torch.nn.functional as F

ROWS, COLS = torch.tensor([3, 0, 3, -1]), torch.tensor([1, 5, 1, 0])


def _even(size):
    return torch.arange(size) % 2 == 0


PLAIN = {
    "rows": lambda a: a[1:3],
    "steps": lambda a: a[1::2, ::3],
    "everything": lambda a: a[...],
    "narrow": lambda a: a.narrow(1, 1, 4),
    "row": lambda a: a[1],
    "column": lambda a: a[:, -1],
    "split": lambda a: a.split([1, a.shape[0] - 1])[1],
    "chunk": lambda a: a.chunk(2, 1)[0],
    "unbind": lambda a: a[:3].unbind()[1],
    "gathered rows": lambda a: a[ROWS],
    "gathered columns": lambda a: a[:, COLS],
    "list": lambda a: a[[2, 2, 0], 1:],
    "mask": lambda a: a[_even(a.shape[0])],
    "pairs": lambda a: a[ROWS, COLS],
    "outer pairs": lambda a: a[ROWS[:, None], COLS],
    "matrix of rows": lambda a: a[ROWS.view(2, 2)],
    "index_select": lambda a: a.index_select(1, COLS),
    "triu": lambda a: a.triu(1),
    "tril": lambda a: a.tril(),
    "diagonal": lambda a: a.diagonal(1),
    "T": lambda a: a.T,
    "mT": lambda a: a.mT,
    "transpose": lambda a: a.transpose(1, 0),
    "permute": lambda a: a[None].permute(2, 0, 1),
    "batch": lambda a: a[None],
    "inner dimension": lambda a: a[:, None],
    "squeeze": lambda a: a[None, 1:2].squeeze(),
    "flip": lambda a: a.flip(0, 1),
    "pad": lambda a: F.pad(a, (2, -2, 0, 2)),
    "cat": lambda a: torch.cat([a, a * 2]),
    "cat columns": lambda a: torch.cat((a, a[:, 2:]), dim=1),
    "stack": lambda a: torch.stack([a, a * 2]),
    "stack last": lambda a: torch.stack([a, a * 2], -1),
    "block_diag": lambda a: torch.block_diag(a, a[:2]),
    "index_add": lambda a: a.index_add(0, ROWS[:3], a[:3] * 2),
    "expand": lambda a: a.expand(2, -1, -1),
}
IN_THE_MODE = {
    "reshape": lambda a: a.reshape(-1, 2, a.shape[0]),
    "flatten": lambda a: a.flatten(),
    "contiguous": lambda a: a.contiguous(),
    "kron": lambda a: torch.kron(a[:2, :2] * 2, a),
    "gather": lambda a: a.gather(1, COLS.view(2, 2)),
    "embedding": lambda a: F.embedding(ROWS[:3], a),
    "einsum": lambda a: torch.einsum("ij,kj->ki", a, torch.ones(2, a.shape[1], dtype=a.dtype)),
    "einsum of two": lambda a: torch.einsum("ij,ij->i", a, a),
    "einsum of one": lambda a: torch.einsum("ij->j", a),
}
CALLS = PLAIN | IN_THE_MODE
