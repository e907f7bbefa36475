"""The catalogue: one module for each kind of fault."""

from . import bad_input, destinations, gradients, memory, missing, structure, values

GROUPS = [
    module.fault
    for module in (values, destinations, structure, missing, gradients, memory, bad_input)
]
