"""The switch for the stand-ins, which are loaded only when it is thrown."""

import sys

_PACKAGES = ("torch_sparse", "torch_scatter", "torch_geometric")
_is_installed = False


def install() -> None:
    """Make ``import torch_sparse`` and ``import torch_scatter`` give our stand-ins.

    Neither package has to be installed. Their submodules, their operators in `torch.ops` and files
    that hold a `torch_sparse.SparseTensor` work too. METIS, HGT and ego sampling, and TorchScript
    are left out, and raise an error that says so. A second call does nothing.

    Raises:
        RuntimeError: If one of the two packages or PyTorch Geometric has been imported already.
            PyTorch Geometric looks for them only once.

    Example:
        At the top of a program::

            import torchsparsefix
            torchsparsefix.compat.install()

            from torch_scatter import scatter_mean
            from torch_sparse import SparseTensor
    """
    global _is_installed
    if _is_installed:
        return
    if loaded := [name for name in _PACKAGES if sys.modules.get(name) is not None]:
        raise RuntimeError(
            f"compat.install() must come before the first import of {' and '.join(loaded)}. Call "
            "it at the top of the program, or start that with `python -m torchsparsefix run`."
        )
    from . import _stand_ins

    _stand_ins.register()
    _is_installed = True
