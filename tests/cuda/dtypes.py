"""Refuses on the CPU the dense calls whose dtype CUDA lacks, by PyTorch's own list of operators."""

import contextlib
import functools

import torch

from torchsparsefix._torch.library import Library, Stock


class LackedByCuda(AssertionError):
    pass


@functools.cache
def gaps():
    """Return the ATen name, variant and missing dtypes of each operator that CUDA has less of."""
    from torch.testing._internal.common_methods_invocations import op_db

    found = []
    for op in op_db:
        lacked = set(op.dtypes) - set(op.dtypesIfCUDA)
        if torch.float16 in op.dtypesIfCUDA:  # the list gives bfloat16 only to a GPU that it sees
            lacked.discard(torch.bfloat16)
        if lacked and hasattr(torch.ops.aten, op.aten_name):
            found.append((op.aten_name, op.variant_test_name, lacked))
    return found


class Guard:
    """Stands before the CPU's kernels of those operators, and refuses within `refusing()`."""

    def __init__(self):
        self.is_on, self.library = False, Library("aten")
        for full in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
            name = full.removeprefix("aten::").partition(".")[0].removesuffix("_")
            if lacks := [gap[1:] for gap in gaps() if gap[0] == name]:
                self.library.register(full, "CPU", self._kernel(Stock(full, "CPU"), lacks))

    def _kernel(self, stock, lacks):
        def kernel(first, *args, **options):
            words = [x for x in args if isinstance(x, str)]
            for variant, dtypes in lacks if self.is_on else ():
                if first.dtype in dtypes and (not words or variant in words):
                    raise LackedByCuda(f"CUDA has no {stock.name} {variant} for {first.dtype}")
            return stock(first, *args, **options)

        return kernel

    @contextlib.contextmanager
    def refusing(self):
        self.is_on = True
        try:
            yield
        finally:
            self.is_on = False
