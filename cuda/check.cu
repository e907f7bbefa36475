// Whether a pattern is valid and canonical, in one pass: O(entries + rows).
//
// A descent is an entry that does not come after the one before it. A compressed pattern counts the
// descents of its columns and takes away those at the start of a row, so no entry looks for its
// row. Coordinates measure a row from its first entry, by a search that doubles its stride.

#include "lanes.cuh"
#include "patterns.cuh"

namespace sparsefix::gpu {
namespace {

// Unsigned, because the atomics are. Descents wrap below zero, and only their total has a meaning.
struct Findings {
  unsigned long long invalid, descents, longest;
};

// Stands for the longest row of coordinates whose rows are out of order.
constexpr unsigned long long kUnmeasured = ~0ull;

__device__ Findings join(Findings a, Findings b) {
  return {a.invalid | b.invalid, a.descents + b.descents,
          a.longest > b.longest ? a.longest : b.longest};
}

// Every thread of the block calls this once.
__device__ void report(Findings own, Findings* out) {
  __shared__ Findings warps[kBlock / kWarp];
  for (int distance = 1; distance < kWarp; distance *= 2) {
    own = join(own, shuffle_xor(own, distance));
  }
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kBlock / kWarp; ++warp) own = join(own, warps[warp]);
  if (own.invalid) atomicMax(&out->invalid, own.invalid);
  if (own.descents) atomicAdd(&out->descents, own.descents);
  if (own.longest) atomicMax(&out->longest, own.longest);
}

__global__ void __launch_bounds__(kBlock)
    inspect_compressed(Indices pointers, Indices indices, int64_t rows, int64_t cols, int64_t count,
                       Findings* out) {
  Findings own = {};
  for (int64_t e = thread_number(); e < count; e += thread_count()) {
    const int64_t col = indices[e];
    own.invalid |= col < 0 || col >= cols;
    own.descents += e > 0 && indices[e - 1] >= col;
  }
  for (int64_t row = thread_number(); row <= rows; row += thread_count()) {
    const int64_t begin = pointers[row], end = row < rows ? pointers[row + 1] : begin;
    if (begin < 0 || end < begin || end > count || (row == 0 && begin != 0) ||
        (row == rows && begin != count)) {
      own.invalid = 1;
    } else if (begin < end) {
      own.descents -= begin > 0 && indices[begin - 1] >= indices[begin];
      own = join(own, {0, 0, static_cast<unsigned long long>(end - begin)});
    }
  }
  report(own, out);
}

// The number of entries from `first` on that share its row, in O(log length).
__device__ int64_t row_length(Indices rows, int64_t count, int64_t first) {
  const int64_t row = rows[first];
  int64_t reach = 1;
  while (first + reach < count && rows[first + reach] == row) reach *= 2;
  const int64_t end = first + reach < count ? first + reach : count;
  return lower_bound(rows, first + reach / 2 + 1, end, row + 1) - first;
}

__global__ void __launch_bounds__(kBlock)
    inspect_coordinates(const int64_t* indices, Sizes sizes, int64_t count, Findings* out) {
  Findings own = {};
  for (int64_t e = thread_number(); e < count; e += thread_count()) {
    bool tied = e > 0, descent = false;
    for (int64_t dim = 0; dim < sizes.dims; ++dim) {
      const int64_t index = indices[dim * count + e];
      const int64_t before = e > 0 ? indices[dim * count + e - 1] : index;
      own.invalid |= index < 0 || index >= sizes[dim];
      descent |= tied && index < before;
      tied &= index == before;
    }
    own.descents += descent || tied;
    if (sizes.dims == 0 || own.invalid || (e > 0 && indices[e - 1] == indices[e])) continue;
    const bool ordered = e == 0 || indices[e - 1] < indices[e];
    own = join(own, {0, 0, ordered ? row_length({indices, true}, count, e) : kUnmeasured});
  }
  report(own, out);
}

void queue_inspection(const Device& device, const Pattern& pattern, Findings* out) {
  // Each thread takes several entries, so that a block's report costs little beside its reads.
  const auto grid = [&](int64_t items) { return dim3(device.blocks_for(ceil_div(items, 8))); };
  if (pattern.compressed()) {
    device.launch(inspect_compressed, grid(std::max(pattern.count, pattern.rows() + 1)),
                  reader(*pattern.pointers), reader(pattern.indices), pattern.rows(),
                  pattern.cols(), pattern.count, out);
  } else {
    const DeviceShape shape(device, pattern.shape);
    device.launch(inspect_coordinates, grid(pattern.count), data<int64_t>(pattern.indices),
                  shape.sizes, pattern.count, out);
  }
}

// Copies an invalid pattern to the host, and raises an error that names its first fault.
[[noreturn]] void explain(const Device& device, const Pattern& pattern) {
  const auto fetch = [&](const Tensor& array) {
    const Tensor wide = widened(device, array);
    return device.read(data<int64_t>(wide), wide.numel());
  };
  const int64_t count = pattern.count;
  const std::vector<int64_t> indices = fetch(pattern.indices);
  if (pattern.compressed()) {
    const std::vector<int64_t> pointers = fetch(*pattern.pointers);
    const int64_t rows = pattern.rows();
    require(pointers[0] == 0, "pointers[0] is ", pointers[0], ", but must be 0");
    for (int64_t r = 0; r <= rows; ++r) {
      require(pointers[r] >= 0 && pointers[r] <= count, "pointers[", r, "] is ", pointers[r],
              ", out of bounds for ", count, " entries");
    }
    require(pointers[rows] == count, "pointers[", rows, "] is ", pointers[rows], ", but must be ",
            count, ", the number of entries");
    for (int64_t r = 1; r <= rows; ++r) {
      require(pointers[r] >= pointers[r - 1], "pointers[", r, "] is ", pointers[r],
              ", less than the ", pointers[r - 1], " before it");
    }
    for (int64_t e = 0; e < count; ++e) {
      require(indices[e] >= 0 && indices[e] < pattern.cols(), "indices[", e, "] is ", indices[e],
              ", out of bounds for size ", pattern.cols());
    }
  } else {
    for (int64_t dim = 0; dim < pattern.dims(); ++dim) {
      for (int64_t e = 0; e < count; ++e) {
        const int64_t index = indices[dim * count + e], size = pattern.shape[dim];
        require(index >= 0 && index < size, "indices[", dim, ", ", e, "] is ", index,
                ", out of bounds for dimension ", dim, " of size ", size);
      }
    }
  }
  fail("the indices changed while they were being read");
}

Facts inspect(const Device& device, const Pattern& pattern) {
  const Tensor scratch = device.scratch<Findings>(1);
  Findings* out = mutable_data<Findings>(scratch);
  device.fill_bytes(out, 0, sizeof(Findings));
  queue_inspection(device, pattern, out);
  const Findings found = device.read(out);
  if (found.invalid) explain(device, pattern);
  const bool measured = pattern.dims() > 0 && found.longest != kUnmeasured;
  return Facts::found(found.descents == 0, measured ? static_cast<int64_t>(found.longest) : -1);
}

int64_t check(OptionalTensor pointers, Tensor indices, Shape shape, bool wait) {
  const Pattern pattern(pointers, indices, shape);
  const Device device(pattern.indices);
  if (wait) return inspect(device, pattern).bits;
  verify(device, pattern, Order::any);
  return Facts::kValid;
}

std::tuple<Tensor, Tensor, int64_t> copy(OptionalTensor pointers, Tensor indices, Shape shape) {
  const Pattern pattern(pointers, indices, shape);
  const Device device(pattern.indices);
  const Arrays out = copy_pattern(device, pattern, Order::any);
  return {out.pointers, out.indices, Facts::kValid};
}

}  // namespace

void verify(const Device& device, const Pattern& pattern, Order order) {
  checked_for_each(device, pattern, order, 0, [] __device__(const PatternView&, int64_t) {});
}

Arrays copy_pattern(const Device& device, const Pattern& pattern, Order order) {
  const int64_t count = pattern.count, slots = pattern.compressed() ? pattern.rows() + 1 : 0;
  const int64_t arrays = pattern.compressed() ? 1 : pattern.dims();
  const int32_t dtype = dtype_code(pattern.indices);
  const Arrays out = {device.array({slots}, dtype),
                      device.array(pattern.index_shape(count), dtype)};
  const IndexWriter pointers = writer(out.pointers), indices = writer(out.indices);
  checked_for_each(device, pattern, order, std::max(count, slots),
                   [=] __device__(const PatternView& view, int64_t i) {
                     if (i < slots) pointers.set(i, view.pointers[i]);
                     for (int64_t array = 0; i < count && array < arrays; ++array) {
                       indices.set(array * count + i, view.indices[array * count + i]);
                     }
                   });
  return out;
}

STABLE_TORCH_LIBRARY_IMPL(sparsefix, CUDA, m) {
  m.impl("_check", TORCH_BOX(&check));
  m.impl("_copy", TORCH_BOX(&copy));
}

}  // namespace sparsefix::gpu
