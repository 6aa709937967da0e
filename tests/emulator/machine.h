// What a kernel asks of the emulated multiprocessor.
#pragma once
#include <stddef.h>

namespace emulator {

struct Dim {
  unsigned x, y, z;
  size_t count() const { return size_t(x) * y * z; }
};

struct Parameter {
  size_t bytes;
  bool is_pointer;
};

// What translate.py exports for each kernel.
struct Kernel {
  void (*run)(void** arguments);
  unsigned most_threads;
  Dim cluster;  // Zeros, unless the source says __cluster_dims__.
  unsigned count;
  Parameter parameters[512];
};

// CUDA's own error codes.
enum Fault {
  kNone = 0,
  kIllegalAddress = 700,
  kTimeout = 702,
  kIllegalInstruction = 715,
  kMisaligned = 716,
};

constexpr int kWarp = 32;

// blocks.cpp

extern Dim thread_index, block_index, block_size, grid_size, cluster_size;
extern unsigned cluster_rank;

[[noreturn]] void fail(Fault fault, const char* reason);
// With no count, all the block's threads that have not ended.
void barrier(unsigned number = 0, unsigned threads = 0);
// Once every lane of the warp has come, `operation` is called with each lane's `operands`. With no
// operation, lanes that have ended are not waited for.
void with_warp(void (*operation)(void** lanes), void* operands);
void arrive_in_cluster();
void wait_for_cluster();
void wait_for_launch_ahead();

// counts.cpp

void count_access(const void* start, size_t bytes, bool is_store, const void* instruction);

// shared_memory.cpp

enum Reach { kBlock, kCluster };

extern char* dynamic_shared;

// Returns the block's memory for the declaration at `site`.
void* static_shared(const void* site, size_t bytes);
unsigned shared_address(const void* pointer);
unsigned address_in_block(unsigned address, unsigned rank);
// Checks an access that is aligned to its size, and returns where it goes.
char* shared_at(unsigned address, unsigned bytes, Reach reach = kBlock);
// Lets wgmma see what ordinary stores and cp.async have written.
void fence_async_proxy();

// copies.cpp

// The copy lands only when it is waited for. Until then, `target` holds NaNs.
void start_copy(void* target, const void* data, unsigned bytes);
void close_copy_group();
void wait_for_copy_groups(unsigned pending);
void arrive_after_copies(unsigned mbarrier, bool is_counted);
void start_bulk_copy(unsigned target, const void* source, unsigned bytes, unsigned mbarrier);

// tensor_maps.cpp

struct Coordinates {
  unsigned rank;
  bool is_im2col;
  unsigned start[5], offsets[3];
};

void start_tensor_copy(unsigned target, const void* map, const Coordinates& at, unsigned mbarrier);

// mbarriers.cpp

void init_mbarrier(unsigned address, unsigned arrivals);
void expect_bytes(unsigned address, unsigned bytes, Reach reach);
void arrive(unsigned address, unsigned arrivals, Reach reach);
bool try_wait(unsigned address, unsigned parity);

// wgmma.cpp

// One lane's operands of a wgmma.
struct Product {
  unsigned columns;
  bool is_bfloat16, is_left_in_registers;
  unsigned long long left, right;
  unsigned registers[4];
  bool adds;
  int sign;
  bool transposes_left, transposes_right;
  float* const* sums;
};

void fence_products();
void start_product(Product product);
void close_product_group();
void wait_for_product_groups(unsigned pending);

}  // namespace emulator
