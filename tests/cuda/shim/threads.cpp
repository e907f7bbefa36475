// Plays out a grid on one host thread. Each thread of a block is a fiber that runs until it ends or
// reaches a shuffle or a barrier. A warp goes as far as it can before the next one starts, and a
// seeded coin runs a launch's blocks, warps and lanes backwards, so code that relies on an order
// goes wrong. A thread whose assertion fails ends, and the others run on with rubbish in the place
// of its shuffles, so each must keep within bounds by itself.
//
// This file is built without sanitizers, which do not follow a change of stack.

#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <mutex>
#include <random>
#include <utility>

dim3 gridDim, blockDim, blockIdx, threadIdx;

// The linker defines these.
extern char __start_shared_memory[], __stop_shared_memory[];

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

enum class State { at_shuffle, at_barrier, done, trapped };

// What __builtin_setjmp saves. Unlike swapcontext it makes no system call. The functions that jump
// are `noipa`, or their callers would keep values in registers that only seem to be left alone.
using Place = void* [5];

struct Fiber {
  bool started;
  State state;
  unsigned offered, received;
  int source;  // the lane that it reads
  int kind;    // what all the lanes at one shuffle agree on
  void* stack;
  Place place;
};

Fiber fibers[kMostThreads];
Place scheduler;
const std::function<void()>* body;
bool backwards;
const char* failed_claim;

[[noreturn]] __attribute__((noipa)) void jump(Place& to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void pause_at(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  if (__builtin_setjmp(self.place) == 0) jump(scheduler);
}

void serve() {
  for (;;) {
    (*body)();
    pause_at(State::done);
  }
}

[[noreturn]] __attribute__((noipa)) void start(Fiber& fiber) {
  static ucontext_t context;
  fiber.started = true;
  getcontext(&context);
  context.uc_stack.ss_size = kStackBytes;
  if (fiber.stack == nullptr) {
    fiber.stack =
        mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    shim::expect(fiber.stack != MAP_FAILED, "no memory for a thread's stack");
  }
  __asan_unpoison_memory_region(fiber.stack, kStackBytes);  // a trap leaves frames behind
  context.uc_stack.ss_sp = fiber.stack;
  makecontext(&context, serve, 0);
  setcontext(&context);
  __builtin_unreachable();
}

__attribute__((noipa)) void resume(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler) != 0) return;
  Fiber& fiber = fibers[threadIdx.x];
  if (fiber.started) jump(fiber.place);
  start(fiber);
}

unsigned in_turn(unsigned i, unsigned count) { return backwards ? count - 1 - i : i; }

unsigned count_in(State state, unsigned first, unsigned count) {
  return std::count_if(fibers + first, fibers + first + count,
                       [&](const Fiber& fiber) { return fiber.state == state; });
}

void run_warp(unsigned first) {
  for (;;) {
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      const unsigned thread = first + in_turn(lane, kWarp);
      if (fibers[thread].state != State::trapped) resume(thread);
    }
    const unsigned waiting = count_in(State::at_shuffle, first, kWarp);
    if (waiting == 0) return;
    shim::expect(waiting + count_in(State::trapped, first, kWarp) == kWarp,
                 "every lane of a warp must reach a shuffle");
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      Fiber& fiber = fibers[first + lane];
      const Fiber& source = fibers[first + fiber.source];
      const bool met = fiber.state == State::at_shuffle && source.state == State::at_shuffle;
      shim::expect(!met || fiber.kind == source.kind, "lanes must reach the same shuffle");
      fiber.received = met ? source.offered : 0x5a5a5a5a;
    }
  }
}

unsigned exchange(unsigned mask, unsigned value, int source, int kind) {
  shim::expect(mask == 0xffffffffu, "a shuffle must name the whole warp");
  shim::expect(source >= 0 && source < int{kWarp}, "a shuffle must stay inside its warp");
  Fiber& self = fibers[threadIdx.x];
  self.offered = value;
  self.source = source;
  self.kind = kind;
  pause_at(State::at_shuffle);
  return self.received;
}

void run_block() {
  std::fill(__start_shared_memory, __stop_shared_memory, 0x5a);
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    Fiber& fiber = fibers[thread];
    if (fiber.state != State::trapped) continue;
    fiber.started = false;
    fiber.state = State::done;
  }
  const unsigned warps = blockDim.x / kWarp;
  for (;;) {
    for (unsigned warp = 0; warp < warps; ++warp) run_warp(in_turn(warp, warps) * kWarp);
    const unsigned waiting = count_in(State::at_barrier, 0, blockDim.x);
    if (waiting == 0) return;
    shim::expect(waiting == blockDim.x, "every thread of a block must reach a barrier");
  }
}

}  // namespace

unsigned __shfl_xor_sync(unsigned mask, unsigned value, int distance) {
  return exchange(mask, value, threadIdx.x % kWarp ^ distance, distance);
}

unsigned __shfl_sync(unsigned mask, unsigned value, int source) {
  return exchange(mask, value, source, 0);
}

void shim::trap(const char* claim) {
  expect(body != nullptr, claim);
  if (failed_claim == nullptr) failed_claim = claim;
  pause_at(State::trapped);
}

void __syncthreads() { pause_at(State::at_barrier); }

const char* shim::run_grid(dim3 grid, dim3 block, const std::function<void()>& thread) {
  expect(grid.x >= 1 && grid.x <= INT32_MAX && grid.y >= 1 && grid.y <= UINT16_MAX && grid.z == 1,
         "the grid must be within CUDA's limits");
  expect(
      block.x >= kWarp && block.x <= kMostThreads && block.x % kWarp == 0 && block.y * block.z == 1,
      "a block must be a line of whole warps");
  static std::mutex one_grid;
  const std::lock_guard<std::mutex> lock(one_grid);
  gridDim = grid;
  blockDim = block;
  threadIdx = dim3(0, 0, 0);
  body = &thread;
  static std::mt19937 coin;
  backwards = coin() & 1;
  for (unsigned y = 0; y < grid.y; ++y) {
    for (unsigned x = 0; x < grid.x; ++x) {
      blockIdx = dim3(in_turn(x, grid.x), in_turn(y, grid.y), 0);
      run_block();
    }
  }
  body = nullptr;
  return std::exchange(failed_claim, nullptr);
}
