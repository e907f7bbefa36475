// Independent tasks on torch's thread pool.
//
// Kernels cut their work into tasks by its size alone, so that no result depends on the number of
// threads. A task should be worth some ten microseconds; a single one runs on the calling thread.
#pragma once

#include <algorithm>
#include <cstdint>

#include "../../common/counts.h"

namespace sparsefix {

// How many items of `width` elements each make a task of about `elements`.
inline int64_t items_per_task(int64_t elements, int64_t width) {
  return std::max<int64_t>(1, elements / std::max<int64_t>(1, width));
}

// Where part `part` starts when `count` items are cut into `parts` nearly equal parts.
inline int64_t part_start(int64_t count, int64_t parts, int64_t part) {
  return count / parts * part + std::min(part, count % parts);
}

// The number of threads that `tasks` tasks run on.
int worker_count(int64_t tasks);

void run_tasks(int64_t tasks, int workers, const void* body,
               void (*call)(const void* body, int64_t task, int worker));

// Calls body(task, worker) for every task. Calls with the same worker, which is below `workers`,
// never overlap. The first exception stops the rest and is thrown on the calling thread.
template <class F>
void parallel_workers(int64_t tasks, int workers, const F& body) {
  run_tasks(tasks, workers, &body, [](const void* erased, int64_t task, int worker) {
    (*static_cast<const F*>(erased))(task, worker);
  });
}

template <class F>
void parallel_tasks(int64_t tasks, const F& body) {
  parallel_workers(tasks, worker_count(tasks), [&](int64_t task, int) { body(task); });
}

// Calls body(begin, end) on ranges of at most `grain` items that cover [0, count).
template <class F>
void parallel_ranges(int64_t count, int64_t grain, const F& body) {
  const int64_t tasks = ceil_div(count, grain);
  parallel_tasks(tasks, [&](int64_t task) {
    body(part_start(count, tasks, task), part_start(count, tasks, task + 1));
  });
}

}  // namespace sparsefix
