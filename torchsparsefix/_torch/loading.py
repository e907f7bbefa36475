"""What `torch.load` is doing while it rebuilds one of our objects."""

import sys
import traceback

import torch


def is_reading_old_format() -> bool:
    """Return True inside the load of a file that is no zip archive, whose tensors are still blank.

    That format was the default until PyTorch 1.6, and has the tensors' data after the pickle.
    """
    reader = getattr(getattr(torch.serialization, "_legacy_load", None), "__code__", None)
    return any(frame.f_code is reader for frame, _ in traceback.walk_stack(sys._getframe()))
