"""Refuses an unsupported PyTorch before anything depends on it."""

import re

import torch

_OLDEST = (2, 10)

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST:
    raise ImportError(
        f"torchsparsefix needs torch {_OLDEST[0]}.{_OLDEST[1]} or later, but torch "
        f"{torch.__version__} is installed. Upgrade it with `pip install --upgrade torch`."
    )
