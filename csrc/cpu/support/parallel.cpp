// Each worker takes tasks from a contiguous share of its own, then helps with the others' shares.
// That balances uneven tasks, and keeps threads from faulting in the same fresh pages.
#include "parallel.h"

#include <atomic>
#include <exception>

#include "../../common/torch_api.h"
#include "fork.h"

namespace sparsefix {
namespace {

struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

}  // namespace

int worker_count(int64_t tasks) {
  if (tasks <= 1 || pool_may_be_dead()) return 1;
  return static_cast<int>(std::min<int64_t>(tasks, torch::stable::get_num_threads()));
}

void run_tasks(int64_t tasks, int workers, const void* body,
               void (*call)(const void* body, int64_t task, int worker)) {
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  std::vector<Share> shares(workers);
  for (int worker = 0; worker < workers; ++worker) {
    shares[worker].next.store(part_start(tasks, workers, worker), std::memory_order_relaxed);
    shares[worker].end = part_start(tasks, workers, worker + 1);
  }
  std::atomic<bool> failed{false};
  std::exception_ptr fault;
  torch::stable::parallel_for(0, workers, 1, [&](int64_t worker, int64_t) {
    try {
      for (int step = 0; step < workers; ++step) {
        Share& share = shares[(worker + step) % workers];
        while (share.next.load(std::memory_order_relaxed) < share.end && !failed) {
          const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
          if (task < share.end) call(body, task, static_cast<int>(worker));
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) fault = std::current_exception();
    }
  });
  if (fault) std::rethrow_exception(fault);
}

}  // namespace sparsefix
