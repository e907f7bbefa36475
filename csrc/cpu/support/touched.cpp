// Sorts a matrix's entries, if they need it, and notes where the row changes. Time and memory are
// linear in the entries, whatever the shape.
#include "touched.h"

#include "dense.h"
#include "primitives.h"
#include "runs.h"

namespace sparsefix {

TouchedRows::TouchedRows(int dim, const Entries& pattern, const Tensor& given)
    : arrays_(5 * pattern.count + 1) {
  int64_t count = pattern.count;
  int64_t *const rows = arrays_.get(), *const cols = rows + count, *const starts = cols + count;
  int64_t* const scratch = starts + count + 1;
  const int64_t* const row_of = pattern.coordinate(dim, 0, count, scratch);
  const int64_t* const col_of = pattern.coordinate(1 - dim, 0, count, scratch + count);
  const int64_t width = pattern.shape[1 - dim];

  bool in_order = dim == 0 && pattern.facts.canonical();
  int64_t* const keys = starts;
  if (!in_order) {
    vectorized([=] {
      for (int64_t e = 0; e < count; ++e) keys[e] = row_of[e] * width + col_of[e];
    });
    in_order = increase_strictly(keys, count);
  }
  if (in_order) {
    std::copy_n(row_of, count, rows);
    std::copy_n(col_of, count, cols);
    values = compact(given);
  } else {
    const Runs runs(keys, count, pattern.positions());
    count = runs.count;
    for (int64_t run = 0; run < count; ++run) {
      const int64_t entry = runs.first_entry(run);
      rows[run] = row_of[entry], cols[run] = col_of[entry];
    }
    values = sum_runs(given, runs.as_rows());
  }

  int64_t touched = 0;
  for (int64_t e = 0, previous = -1; e < count; ++e) {
    const int64_t row = rows[e];
    rows[touched] = row;
    starts[touched] = e;
    touched += row != previous;
    previous = row;
  }
  starts[touched] = count;
  matrix = {starts, cols, touched, width, count};
  names = rows;
}

}  // namespace sparsefix
