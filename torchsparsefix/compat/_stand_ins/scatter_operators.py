"""``torch.ops.torch_scatter``: the package's functions, with every argument given by position."""

import functools

from ..._torch.library import Library
from . import scatter, segments

_OUT = "Tensor(a!)? out"
_PARAMETERS = {
    "scatter_{}": f"Tensor src, Tensor index, int dim, {_OUT}, int? dim_size",
    "segment_{}_coo": f"Tensor src, Tensor index, {_OUT}, int? dim_size",
    "segment_{}_csr": f"Tensor src, Tensor indptr, {_OUT}",
}
_RESULTS = {"sum": "Tensor", "mean": "Tensor", "min": "(Tensor, Tensor)", "max": "(Tensor, Tensor)"}
_SCHEMAS = [
    *(
        f"{name.format(reduce)}({parameters}) -> {result}"
        for name, parameters in _PARAMETERS.items()
        for reduce, result in _RESULTS.items()
    ),
    f"scatter_mul({_PARAMETERS['scatter_{}']}) -> Tensor",
    f"gather_coo(Tensor src, Tensor index, {_OUT}) -> Tensor",
    f"gather_csr(Tensor src, Tensor indptr, {_OUT}) -> Tensor",
]


@functools.cache
def register() -> Library:
    """Define the operators. The cache keeps the library alive, and with it their definitions."""
    library = Library("torch_scatter", "FRAGMENT")
    for schema in _SCHEMAS:
        name = schema.partition("(")[0]
        function = getattr(scatter if name.startswith("scatter") else segments, name)
        library.define(schema)
        library.register(name, "CompositeImplicitAutograd", function)
    return library
