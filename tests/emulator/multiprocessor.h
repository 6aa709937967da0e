// The state of a running cluster, which the .cpp files behind machine.h share.
#pragma once
#include <array>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "machine.h"

namespace emulator {

constexpr int kPoison = 0xFF;

struct Launch {
  void (*kernel)(void** arguments);
  void** arguments;
  Dim grid, block, cluster;
  size_t shared_bytes;
  std::function<bool(const void* start, size_t bytes)> is_global;
  // A dependent launch has this. It returns whether this one has written nothing so far.
  std::function<bool()> finish_launch_ahead;
  bool is_reversed = false;
};

enum State {
  kReady,
  kWithWarp,
  kAtProxyFence,
  kAtBarrier,
  kAtMbarrier,
  kAtClusterBarrier,
  kBehindLaunch,
  kYielding,  // It goes on once nothing else in its block can.
  kFinished,
};

struct Mbarrier {
  unsigned address, arrivals;
  int missing_arrivals, missing_bytes = 0;
  unsigned parity = 0;  // Of the phase that is not complete.
  std::deque<std::function<void()>> landings;
};

struct Copy {
  void* target;
  char data[16];
  unsigned bytes, group;
};

struct Fiber {
  void* resume_point[5];
  State state;
  Dim index;
  void (*operation)(void**);
  void* operands;
  bool is_started, was_refused;
  unsigned barrier, parity, cluster_arrivals, cluster_waits;
  Mbarrier* awaited;
  std::vector<Copy> copies;
  unsigned closed_groups, landed_copies;
};

using Chunk = std::array<unsigned short, 8>;

// A warp's 16 rows of a wgmma, with its operands as they were when it started.
struct StartedProduct {
  Product product;
  unsigned group;
  std::vector<Chunk> left, right;
  std::vector<float*> sums;
};

struct Warp {
  std::deque<StartedProduct> products;
  unsigned closed_groups;
  bool is_fenced;
  size_t history;  // A hash of its wgmmas, in which a warpgroup must agree.
};

struct Block {
  Fiber fibers[1024];
  Warp warps[1024 / kWarp];
  Dim index;
  unsigned rank, live_threads;
  bool is_started;
  struct {
    unsigned waiting, threads;
  } barriers[16];
  char* shared;
  // The same memory as wgmma sees it, which lags until a fence. Empty until it is needed.
  std::vector<char> async_view;
  std::map<const void*, std::pair<void*, size_t>> static_arrays;
  std::map<unsigned, Mbarrier> mbarriers;
};

extern const Launch* running;
extern std::vector<Block*>& cluster;
extern Block* block;
extern Fiber* fiber;

Fault run(const Launch& launch);
void pause_as(State state);

void allocate_shared(Block& owner);
void poison_shared(Block& owner);
void free_shared(Block& owner);
Block& owner_of(unsigned address, Reach reach);
char* shared_range(unsigned address, unsigned bytes, unsigned alignment, Reach reach);
char* async_view_of(Block& owner, const char* pointer);
void update_async_view();
// Where a 128-byte swizzle puts an address: chunk c of a line lies at c ^ (line % 8).
inline unsigned swizzled(unsigned address) { return address ^ (address >> 3 & 0x70); }

Mbarrier& mbarrier_at(unsigned address, Reach reach);
// Takes these off what the phase misses, and returns whether that completed it.
bool count_down(Mbarrier& mbarrier, int arrivals, int bytes);
void start_landing(unsigned target, std::vector<char> data, unsigned mbarrier);

void count_finished_blocks();
// Returns a line for the trace, and starts again from zeros.
std::string take_counts();

// The checks at the end of a block.
void check_copies_landed();
void check_products_finished();

}  // namespace emulator
