"""The grid's rows for the calls that make a diagonal matrix."""

import itertools

import torch

from ..support.samples import DTYPES, PLAIN_FORMS
from .cases import Case
from .value_cases import singles


def _identities(rng, device):
    for form, sizes in itertools.product(PLAIN_FORMS, [(4,), (0,), (4, 6), (6, 4)]):
        want = torch.eye(*sizes, dtype=rng.choice(DTYPES))
        options = {"dtype": want.dtype, "layout": form.layout, "device": torch.device(device)}
        yield Case(sizes, want, want != 0, options)


def _diagonals(function, shapes, *choices):
    def cases(rng, device):
        for a in singles(rng, device, shapes, rounds=8 // len(shapes)):
            if not (a.dense.dim() > 1 and a.tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)):
                given = [rng.randint(-2, 2), *rng.choice(choices or [()])]
                is_sparse = function is torch.diag_embed or a.dense.dim() == 1
                stored = function(a.stored, *given) if is_sparse else None
                yield Case((a, *given), function(a.dense, *given), stored)

    return cases


DIAGONAL_ROWS = {
    "eye": [_identities],
    "diag": [_diagonals(torch.diag, [(5,), (4, 6)]), torch.diag],
    "diag_embed": [_diagonals(torch.diag_embed, [(5,), (4, 6), (0,)], (), (0, 1), (-1, 0))],
}
