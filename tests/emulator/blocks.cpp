// Runs a launch cluster by cluster, with a fiber for each thread.
//
// The order is the least forgiving that CUDA allows. Each lane runs until it has to wait, each warp
// runs as far as it can before another starts, and so does each block of a cluster. So a missing
// barrier gives wrong numbers. Asynchronous work ends only when nothing else can go on.
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "multiprocessor.h"

namespace emulator {

Dim thread_index, block_index, block_size, grid_size, cluster_size;
unsigned cluster_rank;
const Launch* running;
std::vector<Block*>& cluster = *new std::vector<Block*>;
Block* block;
Fiber* fiber;

namespace {

constexpr size_t kStackBytes = 256 << 10;

void* scheduler_point[5];
sigjmp_buf after_fault;
unsigned threads, cluster_phases;
bool is_launch_ahead_running, runs_backwards;

// The compiler's own jumps make no system call, unlike swapcontext.
// They keep no register, which callers would count on if the compiler looked inside.
__attribute__((noipa)) void jump(void** point) { __builtin_longjmp(point, 1); }

void fiber_main() {
  for (;;) {
    running->kernel(running->arguments);
    --block->live_threads;
    pause_as(kFinished);
  }
}

__attribute__((noipa)) void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // Stacks that all end at the same place in a page would fight over one set of the cache.
  context.uc_stack.ss_size = kStackBytes - (fiber - block->fibers) % 64 * 576;
  makecontext(&context, fiber_main, 0);
  fiber->is_started = true;
  setcontext(&context);
}

__attribute__((noipa)) void resume(Fiber* next) {
  fiber = next;
  thread_index = next->index;
  if (!__builtin_setjmp(scheduler_point)) {
    if (!fiber->is_started) start_fiber();
    jump(fiber->resume_point);
  }
}

bool can_run(const Fiber& lane) {
  return lane.state == kReady || (lane.state == kAtMbarrier && lane.awaited->parity != lane.parity) ||
         (lane.state == kAtClusterBarrier && lane.cluster_waits < cluster_phases) ||
         (lane.state == kBehindLaunch && !is_launch_ahead_running);
}

bool wake(Fiber* lanes, int count, State state) {
  bool has_woken = false;
  for (Fiber* lane = lanes; lane < lanes + count; ++lane)
    if (lane->state == state) lane->state = kReady, has_woken = true;
  return has_woken;
}

[[noreturn]] void fail_as_diverged() {
  fail(kIllegalInstruction, "only some lanes came to an instruction for the whole warp");
}

// Like the functions after it, this returns whether anything moved.
bool run_warp(Fiber* lanes, int count) {
  for (bool has_moved = false;;) {
    int in_state[kFinished + 1] = {};
    for (int turn = 0; turn < count; ++turn) {
      Fiber* lane = lanes + (running->is_reversed ? count - 1 - turn : turn);
      if (can_run(*lane)) resume(lane), has_moved = true;
      ++in_state[lane->state];
    }
    if (in_state[kAtProxyFence]) {
      update_async_view();
      wake(lanes, count, kAtProxyFence);
      continue;
    }
    if (!in_state[kWithWarp] || in_state[kWithWarp] + in_state[kFinished] < count) return has_moved;
    fiber = std::find_if(lanes, lanes + count, [](Fiber& lane) { return lane.state == kWithWarp; });
    const auto operation = fiber->operation;
    void* operands[kWarp];
    for (int i = 0; i < count; ++i) {
      if (lanes[i].state == kWithWarp && lanes[i].operation != operation) fail_as_diverged();
      operands[i] = lanes[i].operands;
    }
    if (operation && in_state[kWithWarp] < kWarp) fail_as_diverged();
    if (operation) operation(operands);
    wake(lanes, count, kWithWarp);
  }
}

// Calls `step` on the warps in their order, until it returns true.
template <typename Step> bool any_warp(Step step) {
  const unsigned warps = (threads + kWarp - 1) / kWarp;
  for (unsigned turn = 0; turn < warps; ++turn) {
    const unsigned first = (runs_backwards ? warps - 1 - turn : turn) * kWarp;
    if (step(block->fibers + first, std::min<int>(kWarp, threads - first))) return true;
  }
  return false;
}

bool open_barriers() {
  bool has_opened = false;
  for (unsigned number = 0; number < std::size(block->barriers); ++number) {
    auto& [waiting, needed] = block->barriers[number];
    if (!waiting || waiting < (needed ? needed : block->live_threads)) continue;
    if (needed && waiting > needed) fail(kIllegalInstruction, "too many threads came to a barrier");
    for (Fiber* each = block->fibers; each < block->fibers + threads; ++each)
      if (each->state == kAtBarrier && each->barrier == number) each->state = kReady;
    waiting = 0, has_opened = true;
  }
  return has_opened;
}

// No more lands than the phase needs, so a count that is too low leaves data missing.
bool land_awaited_copies(Fiber* lanes, int count) {
  for (Fiber* lane = lanes; lane < lanes + count; ++lane) {
    if (lane->state != kAtMbarrier || lane->awaited->landings.empty()) continue;
    auto& landings = lane->awaited->landings;
    for (; !landings.empty() && !can_run(*lane); landings.pop_front()) landings.front()();
    return true;
  }
  return false;
}

bool run_block(Block* next) {
  if (!next->live_threads) return false;
  block = next;
  block_index = block->index, cluster_rank = block->rank, dynamic_shared = block->shared;
  block->is_started = true;
  for (bool has_ever_moved = false;; has_ever_moved = true) {
    bool has_moved = false;
    any_warp([&](Fiber* lanes, int count) { return has_moved |= run_warp(lanes, count), false; });
    if (!block->live_threads) return check_products_finished(), check_copies_landed(), true;
    if (!open_barriers() && !has_moved && !any_warp(land_awaited_copies) &&
        !any_warp([](Fiber* lanes, int count) { return wake(lanes, count, kYielding); }))
      return has_ever_moved;
  }
}

template <typename Test> const Fiber* find_thread(Test test) {
  for (Block* each : cluster)
    if (Fiber* found = std::find_if(each->fibers, each->fibers + threads, test);
        found < each->fibers + threads)
      return found;
  return nullptr;
}

const Fiber* find_thread_in(State state) {
  return find_thread([=](const Fiber& each) { return each.state == state; });
}

// A thread that has ended counts as arrived.
bool open_cluster_barrier() {
  auto is_missing = [](const Fiber& each) {
    return each.state != kFinished && each.cluster_arrivals <= cluster_phases;
  };
  return !find_thread(is_missing) && ++cluster_phases;
}

bool finish_launch_ahead() {
  if (!is_launch_ahead_running || !find_thread_in(kBehindLaunch)) return false;
  is_launch_ahead_running = false;
  if (!running->finish_launch_ahead())
    fail(kIllegalAddress, "a dependent launch wrote before it waited for the launch ahead of it");
  return true;
}

[[noreturn]] void fail_as_stuck() {
  static char reason[200];
  if (const Fiber* stuck = find_thread_in(kAtMbarrier)) {
    const Mbarrier& awaited = *stuck->awaited;
    std::snprintf(reason, sizeof reason,
                  "a barrier can never complete: thread %u waits for parity %u of the mbarrier at "
                  "%#x, which lacks %d of %u arrivals and %d bytes",
                  stuck->index.x, stuck->parity, awaited.address, awaited.missing_arrivals,
                  awaited.arrivals, awaited.missing_bytes);
    fail(kTimeout, reason);
  }
  if (find_thread_in(kWithWarp)) fail_as_diverged();
  fail(kTimeout, find_thread_in(kAtClusterBarrier)
                     ? "a barrier can never complete: not all of the cluster's threads arrive"
                     : "a barrier can never complete: not all of its threads come");
}

Dim unravel(size_t number, Dim size) {
  return {unsigned(number % size.x), unsigned(number / size.x % size.y),
          unsigned(number / size.x / size.y)};
}

void reset(Block& next, Dim place) {
  const Dim inside = unravel(next.rank, cluster_size);
  next.index = {place.x * cluster_size.x + inside.x, place.y * cluster_size.y + inside.y,
                place.z * cluster_size.z + inside.z};
  next.is_started = false, next.live_threads = threads;
  for (Fiber* each = next.fibers; each < next.fibers + threads; ++each) {
    each->state = kReady, each->was_refused = false;
    each->copies.clear();
    each->closed_groups = each->landed_copies = each->cluster_arrivals = each->cluster_waits = 0;
  }
  for (Warp& warp : next.warps) warp.is_fenced = false, warp.history = 0;
  next.mbarriers.clear();
  poison_shared(next);
}

void run_cluster(Dim place) {
  for (Block* each : cluster) reset(*each, place);
  cluster_phases = 0;
  for (;;) {
    bool has_moved = false, is_live = false;
    for (size_t turn = 0; turn < cluster.size(); ++turn) {
      Block* next = cluster[runs_backwards ? cluster.size() - 1 - turn : turn];
      has_moved |= run_block(next);
      is_live |= next->live_threads;
    }
    if (!is_live) return;
    if (!has_moved && !open_cluster_barrier() && !finish_launch_ahead()) fail_as_stuck();
  }
}

void run_grid() {
  const Dim clusters = {grid_size.x / cluster_size.x, grid_size.y / cluster_size.y,
                        grid_size.z / cluster_size.z};
  is_launch_ahead_running = bool(running->finish_launch_ahead);
  for (size_t turn = 0; turn < clusters.count(); ++turn) {
    const size_t i = running->is_reversed ? clusters.count() - 1 - turn : turn;
    runs_backwards = i % 2 != running->is_reversed;
    run_cluster(unravel(i, clusters));
    count_finished_blocks();
  }
  if (is_launch_ahead_running)
    fail(kIllegalInstruction, "a dependent launch did not wait for the launch ahead of it");
}

void on_signal(int signal) {
  // Kernels are compiled to trap on a misaligned access.
  siglongjmp(after_fault, signal == SIGSEGV || signal == SIGBUS ? kIllegalAddress : kMisaligned);
}

}  // namespace

Fault run(const Launch& launch) {
  // Blocks are kept for their fibers' stacks, unless a fault leaves those in mid-kernel.
  static Block* kept[16];
  running = &launch;
  grid_size = launch.grid, block_size = launch.block, cluster_size = launch.cluster;
  threads = block_size.count();
  cluster.clear();
  for (unsigned rank = 0; rank < cluster_size.count(); ++rank) {
    Block* next = cluster.emplace_back(kept[rank] = kept[rank] ? kept[rank] : new Block());
    next->rank = rank;
    for (unsigned i = 0; i < threads; ++i) next->fibers[i].index = unravel(i, block_size);
    allocate_shared(*next);
  }

  const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};
  struct sigaction ours = {}, theirs[4];
  ours.sa_handler = on_signal;
  for (int i = 0; i < 4; ++i) sigaction(signals[i], &ours, &theirs[i]);
  const int fault = sigsetjmp(after_fault, true);
  if (!fault) run_grid();
  for (int i = 0; i < 4; ++i) sigaction(signals[i], &theirs[i], nullptr);

  for (Block* each : cluster) {
    free_shared(*each);
    if (fault) delete std::exchange(kept[each->rank], nullptr);
  }
  return Fault(fault);
}

__attribute__((noipa)) void pause_as(State state) {
  fiber->state = state;
  if (!__builtin_setjmp(fiber->resume_point)) jump(scheduler_point);
}

void fail(Fault fault, const char* reason) {
  std::fprintf(stderr, "emulator: %s\n", reason);
  siglongjmp(after_fault, fault);
}

void barrier(unsigned number, unsigned count) {
  if (number >= std::size(block->barriers) || count % kWarp)
    fail(kIllegalInstruction, "a barrier needs a number below 16, and a count of whole warps");
  fiber->barrier = number;
  block->barriers[number] = {block->barriers[number].waiting + 1, count};
  pause_as(kAtBarrier);
}

void with_warp(void (*operation)(void**), void* operands) {
  fiber->operation = operation;
  fiber->operands = operands;
  pause_as(kWithWarp);
}

void arrive_in_cluster() {
  if (fiber->cluster_arrivals++ > fiber->cluster_waits)
    fail(kIllegalInstruction, "a thread arrived twice at the cluster's barrier with no wait");
}

void wait_for_cluster() {
  pause_as(kAtClusterBarrier);
  ++fiber->cluster_waits;
}

void wait_for_launch_ahead() {
  if (is_launch_ahead_running) pause_as(kBehindLaunch);
}

}  // namespace emulator
