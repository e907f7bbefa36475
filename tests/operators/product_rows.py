"""The grid's cases for the rarer products and masks."""

import torch

from ..support.samples import COO, CSR, DTYPES, FORMS, Form, dense_sample, sparse_sample, wide
from .cases import Case
from .spellings import ADAPTERS

_FORMS = [form for form in FORMS if form.holds((4, 6))]


def _factors(rng, form, device):
    dtype = rng.choice(DTYPES)
    a = sparse_sample(rng, form, (4, 6), dtype, device=device)
    return a, dense_sample(rng, (6, 6), dtype, device=device), dtype


def row_products(*, is_added=False):
    def cases(rng, device):
        for form in _FORMS * 2:
            a, x, dtype = _factors(rng, form, device)
            want, stored = wide(a.dense) @ wide(x.dense), a.stored.any(1, True).expand(4, 6)
            if not is_added:
                yield Case((a, x), want.to(dtype), stored)
                continue
            c = sparse_sample(
                rng, rng.choice([f for f in _FORMS if not f.block]), (4, 6), dtype, device=device
            )
            beta = rng.choice([0, 1])
            want = (beta * wide(c.dense) + want).to(dtype)
            yield Case((c, a, x), want, stored | c.stored, {"beta": beta})

    return cases


def chains(rng, device):
    for form in _FORMS * 2:
        a, x, dtype = _factors(rng, form, device)
        if dtype is torch.bool:  # which two dense factors refuse
            continue
        first = dense_sample(rng, rng.choice([(4,), (2, 4)]), dtype, device=device)
        inner = (wide(a.dense) @ wide(x.dense)).to(dtype)
        want = (wide(first.dense) @ wide(inner)).to(dtype)
        yield Case(([first.tensor, a.tensor, x.tensor],), want)


def _canonical(sample, layout):
    """Return the sample's matrix without its repeats, in which stock's kernels differ from ours."""
    indices = sample.stored.nonzero().T
    tensor = torch.sparse_coo_tensor(indices, sample.dense[sample.stored], sample.dense.shape)
    return tensor.coalesce().to_sparse(layout=layout).to(sample.tensor.device)


def coo_masks(rng, device):
    for dtype in DTYPES:
        a, mask = (sparse_sample(rng, Form(COO), (4, 6), dtype, device=device) for _ in range(2))
        yield Case((a, _canonical(mask, COO)), a.dense * mask.stored, mask.stored)


def written_samples(rng, device):
    for dtype in [torch.float32, torch.float64, torch.complex64] * 2:
        a = sparse_sample(rng, Form(CSR), (4, 6), dtype, device=device)
        x, y = (dense_sample(rng, shape, dtype, device=device) for shape in ((4, 3), (3, 6)))
        yield Case((_canonical(a, CSR), x, y), a.dense + x.dense @ y.dense * a.stored, a.stored)


ADAPTERS["multi_dot"] = lambda spelling: spelling._replace(accepts=lambda args, options: True)
