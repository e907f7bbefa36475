"""What PyTorch's modules and loaders use to copy, cast and batch a tensor."""

from .library import parameters
from .version import find

COLLATE_FUNCTIONS = find("utils.data._utils.collate.default_collate_fn_map")
drop_cached_attributes = find("Tensor._clear_non_serializable_cached_data")

# Asked before ``a.data = b``, and by a module before it casts a parameter in that way.
SHALLOW_COPY_TEST = "aten::_has_compatible_shallow_copy_type"
parameters(SHALLOW_COPY_TEST)
