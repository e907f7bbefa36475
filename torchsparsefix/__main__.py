"""``python -m torchsparsefix``."""

import sys

from ._selftest.command import main

if __name__ == "__main__":
    sys.exit(main())
