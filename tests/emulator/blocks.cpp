// Runs a launch block by block, with a fiber for each thread.
//
// The order is the least forgiving that CUDA allows. Each lane runs until it has to wait, and each
// warp runs on to the next barrier before another starts, so a missing barrier gives wrong numbers.
// Shared memory starts out as NaNs.
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "machine.h"

namespace emulator {

Dim thread_index, block_index, block_size, grid_size;
char* dynamic_shared;

namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr int kPoison = 0xFF;

enum State { kReady, kAtBarrier, kWithWarp, kFinished };

struct Copy {
  void* target;
  char data[16];
  unsigned bytes, group;
};

struct Fiber {
  void* resume_point[5];
  bool started, has_waited;
  State state;
  Dim index;
  void (*operation)(void**);
  void* operands;
  std::vector<Copy> copies;
  unsigned closed_groups;
};

Fiber* const fibers = new Fiber[1024]();
Fiber* current;
const Launch* running;
void* scheduler_point[5];
sigjmp_buf after_fault;
std::map<const void*, std::pair<void*, size_t>> static_arrays;

// The compiler's own jumps make no system call, unlike swapcontext.
__attribute__((noinline)) void jump(void** point) { __builtin_longjmp(point, 1); }

__attribute__((noinline)) void pause_as(State state) {
  current->state = state;
  if (!__builtin_setjmp(current->resume_point)) jump(scheduler_point);
}

void fiber_main() {
  for (;;) {
    current->has_waited = false;
    running->kernel(running->arguments);
    if (running->is_dependent && !current->has_waited)
      fail(kIllegalInstruction, "a dependent launch did not wait for the launch ahead of it");
    pause_as(kFinished);
  }
}

__attribute__((noinline)) void start(Fiber* fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = kStackBytes;
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // Stacks that all end at the same place in a page would fight over one set of the cache.
  context.uc_stack.ss_size -= (fiber - fibers) % 64 * 576;
  makecontext(&context, fiber_main, 0);
  fiber->started = true;
  setcontext(&context);
}

__attribute__((noinline)) void resume(Fiber* fiber) {
  current = fiber;
  thread_index = fiber->index;
  if (!__builtin_setjmp(scheduler_point)) {
    if (!current->started) start(current);
    jump(current->resume_point);
  }
}

// Returns whether any lane waits at a barrier.
bool run_warp(Fiber* lanes, int count) {
  for (;;) {
    int together = 0, at_barrier = 0;
    void* operands[kWarp];
    for (int lane = 0; lane < count; ++lane) {
      if (lanes[lane].state != kFinished) resume(&lanes[lane]);
      together += lanes[lane].state == kWithWarp;
      at_barrier += lanes[lane].state == kAtBarrier;
      operands[lane] = lanes[lane].operands;
    }
    if (!together) return at_barrier;
    auto agrees = [&](const Fiber& lane) { return lane.operation == lanes[0].operation; };
    if (together < kWarp || !std::all_of(lanes, lanes + kWarp, agrees))
      fail(kIllegalInstruction, "only some lanes came to an instruction for the whole warp");
    lanes[0].operation(operands);
  }
}

void run_block(bool backwards) {
  const int count = block_size.x * block_size.y * block_size.z;
  const int warps = (count + kWarp - 1) / kWarp;
  for (int i = 0; i < count; ++i) {
    fibers[i].state = kReady;
    fibers[i].copies.clear();
    fibers[i].closed_groups = 0;
  }
  std::memset(dynamic_shared, kPoison, running->shared_bytes);
  for (auto& [site, array] : static_arrays) std::memset(array.first, kPoison, array.second);
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (int turn = 0; turn < warps; ++turn) {
      int first = (backwards ? warps - 1 - turn : turn) * kWarp;
      waiting |= run_warp(fibers + first, std::min(kWarp, count - first));
    }
  }
}

Dim unravel(size_t number, Dim size) {
  return {unsigned(number % size.x), unsigned(number / size.x % size.y),
          unsigned(number / size.x / size.y)};
}

// Of exactly this size, so that the address sanitiser sees any access past the end.
void* allocate(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 128, bytes)) std::abort();
  return std::memset(memory, kPoison, bytes);
}

void on_signal(int signal) {
  // Kernels are compiled to trap on a misaligned access.
  siglongjmp(after_fault, signal == SIGSEGV || signal == SIGBUS ? kIllegalAddress : kMisaligned);
}

}  // namespace

Fault run(const Launch& launch) {
  running = &launch;
  grid_size = launch.grid;
  block_size = launch.block;
  dynamic_shared = static_cast<char*>(allocate(launch.shared_bytes));
  for (unsigned i = 0; i < block_size.x * block_size.y * block_size.z; ++i)
    fibers[i].index = unravel(i, block_size);

  const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};
  struct sigaction ours = {}, theirs[4];
  ours.sa_handler = on_signal;
  for (int i = 0; i < 4; ++i) sigaction(signals[i], &ours, &theirs[i]);
  const int fault = sigsetjmp(after_fault, true);
  if (!fault) {
    for (size_t i = 0; i < size_t(grid_size.x) * grid_size.y * grid_size.z; ++i) {
      block_index = unravel(i, grid_size);
      run_block(i % 2);
    }
  }
  for (int i = 0; i < 4; ++i) sigaction(signals[i], &theirs[i], nullptr);

  std::free(dynamic_shared);
  for (auto& [site, array] : static_arrays) std::free(array.first);
  static_arrays.clear();
  return Fault(fault);
}

void fail(Fault fault, const char* reason) {
  std::fprintf(stderr, "emulator: %s\n", reason);
  siglongjmp(after_fault, fault);
}

void barrier() { pause_as(kAtBarrier); }

void wait_for_launch_ahead() { current->has_waited = true; }

void with_warp(void (*operation)(void**), void* operands) {
  current->operation = operation;
  current->operands = operands;
  pause_as(kWithWarp);
}

void* static_shared(const void* site, size_t bytes) {
  auto& array = static_arrays[site];
  if (!array.first) array = {allocate(bytes), bytes};
  return array.first;
}

void start_copy(void* target, const void* data, unsigned bytes) {
  Copy copy = {target, {}, bytes, current->closed_groups};
  std::memcpy(copy.data, data, bytes);
  std::memset(target, kPoison, bytes);
  current->copies.push_back(copy);
}

void close_copy_group() { ++current->closed_groups; }

void wait_for_copy_groups(unsigned pending) {
  auto& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending < current->closed_groups; ++copy)
    std::memcpy(copy->target, copy->data, copy->bytes);
  copies.erase(copies.begin(), copy);
}

}  // namespace emulator
