"""The function with which `torch.load` reads a file that is no zip archive."""

from .version import find

# That format was the default until PyTorch 1.6, and has the tensors' data after the pickle.
OLD_FORMAT_READER = find("serialization._legacy_load")
