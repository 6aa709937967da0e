// What a kernel asks of the emulated multiprocessor, which blocks.cpp implements.
#pragma once
#include <stddef.h>

namespace emulator {

struct Dim {
  unsigned x, y, z;
};

struct Launch {
  void (*kernel)(void** arguments);
  void** arguments;
  Dim grid, block;
  size_t shared_bytes;
  bool is_dependent;  // It may start before the launch ahead of it has ended.
};

struct Parameter {
  size_t bytes;
  bool is_pointer;
};

// What translate.py exports for each kernel.
struct Kernel {
  void (*run)(void** arguments);
  unsigned most_threads;
  unsigned count;
  Parameter parameters[512];
};

// CUDA's own error codes.
enum Fault { kNone = 0, kIllegalAddress = 700, kIllegalInstruction = 715, kMisaligned = 716 };

constexpr int kWarp = 32;

extern Dim thread_index, block_index, block_size, grid_size;
extern char* dynamic_shared;

Fault run(const Launch& launch);
[[noreturn]] void fail(Fault fault, const char* reason);

void barrier();
// Each thread of a dependent launch must come here.
void wait_for_launch_ahead();
// Once every lane of the warp has come, `operation` is called with each lane's `operands`.
void with_warp(void (*operation)(void** lanes), void* operands);
// Returns the block's memory for the declaration at `site`.
void* static_shared(const void* site, size_t bytes);

// The copy lands only when its group is waited for. Until then, `target` holds NaNs.
void start_copy(void* target, const void* data, unsigned bytes);
void close_copy_group();
void wait_for_copy_groups(unsigned pending);

}  // namespace emulator
