// Each access is one call of the dispatcher, which the caller keeps below autograd.
#include "sparse_tensors.h"

#include "../support/dense.h"
#include "../support/primitives.h"

namespace sparsefix {
namespace {

using torch::stable::detail::from;

template <class Result, class... Arguments>
Result call(const char* name, const Arguments&... arguments) {
  StableIValue stack[] = {from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, "", stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Result>(stack[0]);
}

template <class... Types>
bool holds_any(const Tensor& tensor) {
  const int32_t code = dtype_code(tensor);
  return ((code == dtype_code<Types>()) || ...);
}

// `new_tensor` of torchsparsefix/_layouts/tensors.py in one call. `code` is 0 for COO, 1 for CSR
// and 2 for CSC. Index arrays that are not fresh, or not known to be valid, are copied and checked.
Tensor assemble(int64_t code, OptionalTensor pointers, Tensor indices, Tensor values, Shape sizes,
                int64_t facts, bool is_fresh) {
  const Layout layout = code == 0 ? Layout::coo : code == 1 ? Layout::csr : Layout::csc;
  bool flagged = Facts{facts}.has(Facts::kFlagged);
  if (!Facts{facts}.valid()) {
    Shape grid(sizes.begin(), sizes.begin() + (pointers ? 2 : indices.size(0)));
    if (layout == Layout::csc) std::swap(grid[0], grid[1]);
    if (is_fresh) {
      const Entries pattern(pointers, indices, grid);
      if (!is_canonical(pattern)) require_bounds(pattern), flagged = false;
    } else {
      std::tie(pointers, indices, facts) = copy(pointers, indices, grid);
      flagged = flagged && Facts{facts}.canonical();
    }
  } else if (!is_fresh) {
    if (pointers) pointers = duplicate(*pointers);
    indices = duplicate(indices);
  }
  return put_together(layout, sizes, pointers ? *pointers : indices, indices, values, flagged);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CompositeExplicitAutograd, m) {
  m.impl("_fast_assemble", TORCH_BOX(&assemble));
}

Layout layout_of(const Tensor& tensor) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &code));
  if (device_code(tensor) != aoti_torch_device_type_cpu()) return Layout::other;
  if (code == aoti_torch_layout_strided()) return Layout::dense;
  if (code == aoti_torch_layout_sparse_coo()) return Layout::coo;
  if (code == aoti_torch_layout_sparse_csr()) return Layout::csr;
  return code == aoti_torch_layout_sparse_csc() ? Layout::csc : Layout::other;
}

std::optional<SparseTensor> taken_apart(const Tensor& tensor) {
  const Layout layout = layout_of(tensor);
  if (layout == Layout::dense || layout == Layout::other) return std::nullopt;
  const bool real =
      holds_any<float, double, BFloat16, Half, bool, int64_t, int32_t, int16_t, int8_t, uint8_t>(
          tensor);
  if (!real && !holds_any<Complex<float>, Complex<double>>(tensor)) return std::nullopt;
  const bool coo = layout == Layout::coo, by_rows = layout == Layout::csr;
  const Tensor values = call<Tensor>(coo ? "aten::_values" : "aten::values", tensor);
  if (dtype_code(values) != dtype_code(tensor) || call<bool>("aten::is_neg", values) ||
      (!real && call<bool>("aten::is_conj", values))) {
    return std::nullopt;
  }
  const auto view = tensor.sizes();
  const Shape sizes(view.begin(), view.end());
  if (coo) {
    const Tensor indices = call<Tensor>("aten::_indices", tensor);
    const int64_t sparse_dim = indices.size(0);
    if (sparse_dim == 0 || sparse_dim + values.dim() - 1 != tensor.dim()) return std::nullopt;
    return {{layout, sizes, {}, indices, Shape(view.begin(), view.begin() + sparse_dim), values}};
  }
  if (sizes.size() != 2 || values.dim() != 1) return std::nullopt;
  const Tensor pointers =
      call<Tensor>(by_rows ? "aten::crow_indices" : "aten::ccol_indices", tensor);
  const Tensor indices = call<Tensor>(by_rows ? "aten::col_indices" : "aten::row_indices", tensor);
  if (dtype_code(pointers) != dtype_code(indices) || indices.numel() != values.numel()) {
    return std::nullopt;
  }
  return {{layout, sizes, pointers, indices, by_rows ? sizes : Shape{sizes[1], sizes[0]}, values}};
}

bool is_flagged(const Tensor& coo) { return call<bool>("aten::is_coalesced", coo); }

Tensor put_together(Layout layout, const Shape& sizes, const Tensor& pointers,
                    const Tensor& indices, const Tensor& values, bool flagged) {
  const auto none = std::nullopt;
  if (layout == Layout::coo) {
    return call<Tensor>("aten::_sparse_coo_tensor_unsafe", indices, values, sizes, none, none, none,
                        none, std::optional(flagged));
  }
  using Theirs = torch::headeronly::Layout;
  return call<Tensor>("aten::_sparse_compressed_tensor_unsafe", pointers, indices, values, sizes,
                      std::optional(values.scalar_type()),
                      std::optional(layout == Layout::csr ? Theirs::SparseCsr : Theirs::SparseCsc),
                      none, none);
}

Tensor alias(const Tensor& tensor) { return call<Tensor>("aten::alias", tensor); }

}  // namespace sparsefix
