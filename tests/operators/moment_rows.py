"""The grid's rows for variances and standard deviations."""

import torch

from .value_cases import reduction

_DTYPES = [torch.float32, torch.float64, torch.complex128]


def _moments(function):
    def cases(rng, device):
        for case in reduction(function, keepdim=False, dtypes=_DTYPES)(rng, device):
            options = {"correction": rng.choice([0, 1])} if len(case.operands) > 1 else {}
            want = function(case.operands[0].dense, *case.operands[1:], **options)
            yield case._replace(want=want, options=options)

    return [cases]


MOMENT_ROWS = {
    "var": _moments(torch.var),
    "std": _moments(torch.std),
    "var_mean": _moments(torch.var),
    "std_mean": _moments(torch.std),
}
