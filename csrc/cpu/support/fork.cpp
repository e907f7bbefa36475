// Keeps fork safe. GNU OpenMP gives each thread that starts a parallel region a pool of its own. A
// child inherits the forking thread's record of that pool but not its threads, and waits for them
// in its first parallel region.
//
// So the forking thread gives up its pool just before a fork, and parent and child each start a new
// one when they need it. Where that could not be done, the child's main thread, which is the one
// that forked, runs our kernels alone.
#include "fork.h"

#ifdef __linux__
#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

namespace sparsefix {
namespace {

using Pause = int (*)(int kind);
constexpr int kSoftPause = 1;  // omp_pause_soft, which keeps the thread count and other settings

// omp_pause_resource_all, if the runtime that torch's calls resolve to has it.
Pause find_pause() {
  void* const pause = dlsym(RTLD_DEFAULT, "omp_pause_resource_all");
  void* const in_use = dlsym(RTLD_DEFAULT, "omp_get_max_threads");
  Dl_info first, second;
  const bool found = pause && in_use && dladdr(pause, &first) && dladdr(in_use, &second) &&
                     first.dli_fbase == second.dli_fbase;
  return found ? reinterpret_cast<Pause>(pause) : nullptr;
}

// False if this process has run exec since it was forked.
bool may_be_a_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  std::FILE* const file = std::fopen("/proc/self/stat", "re");
  if (file == nullptr) return true;
  char line[512];
  line[std::fread(line, 1, sizeof line - 1, file)] = '\0';
  std::fclose(file);
  const char* const after_name = std::strrchr(line, ')');
  unsigned flags;
  return after_name == nullptr ||
         std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) != 1 ||
         (flags & kForkedWithoutExec);
}

const Pause pause_pool = find_pause();
bool main_pool_in_doubt = may_be_a_fork();
thread_local bool released = false;

// Pausing joins the pool's threads, so it would wait for ever on a dead pool.
void before_fork() { released = pause_pool && !pool_may_be_dead() && pause_pool(kSoftPause) == 0; }

void in_child() { main_pool_in_doubt = !released; }

[[maybe_unused]] const int registration = pthread_atfork(before_fork, nullptr, in_child);

}  // namespace

bool pool_may_be_dead() { return main_pool_in_doubt && syscall(SYS_gettid) == getpid(); }

}  // namespace sparsefix
#else
bool sparsefix::pool_may_be_dead() { return false; }  // the runtimes there recover by themselves
#endif
