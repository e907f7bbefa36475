"""Refuses an unsupported PyTorch before anything depends on it."""

import functools
import re
from typing import Any

import torch

_OLDEST = (2, 10)

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST:
    raise ImportError(
        f"torchsparsefix needs torch {_OLDEST[0]}.{_OLDEST[1]} or later, but torch "
        f"{torch.__version__} is installed. Upgrade it with `pip install --upgrade torch`."
    )


class MissingName(ImportError):
    """This PyTorch lacks a private name that the package uses."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"torchsparsefix needs {name}, which torch {torch.__version__} lacks, so PyTorch is "
            "left unpatched. Upgrade torchsparsefix, or install a torch that it supports."
        )


def find(path: str) -> Any:
    """The attribute ``torch.<path>``."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        raise MissingName(f"torch.{path}") from None
