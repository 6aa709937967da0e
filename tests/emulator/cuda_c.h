// CUDA C's built-ins. Every kernel is compiled with this in front.
#pragma once
#include <math.h>
#include <string.h>

#include "machine.h"

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define gridDim emulator::grid_size
#define __expf expf
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")

#define VECTORS(name, T)                                               \
  struct alignas(8) name##2 { T x, y; };                               \
  struct alignas(16) name##4 { T x, y, z, w; };                        \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }           \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(float, float)

// For floats, these drop a NaN, as CUDA's do.
template <typename T> T max(T a, T b) { return a < b || a != a ? b : a; }
template <typename T> T min(T a, T b) { return b < a || a != a ? b : a; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
// The empty statement keeps g++ from joining the product to an addition.
template <typename T> T rounded(T x) {
  asm("" : "+m"(x));
  return x;
}
inline float __fmul_rn(float a, float b) { return rounded(a * b); }
inline double __dmul_rn(double a, double b) { return rounded(a * b); }
// Only one thread runs at a time.
template <typename T> T exchanged(T* place, T next) {
  const T old = *place;
  return *place = next, old;
}
template <typename T> T atomicAdd(T* place, T x) { return exchanged<T>(place, *place + x); }
template <typename T> T atomicMax(T* place, T x) { return exchanged(place, max(*place, x)); }
template <typename T> T atomicMin(T* place, T x) { return exchanged(place, min(*place, x)); }
template <typename T> T atomicCAS(T* place, T seen, T x) { return exchanged(place, *place == seen ? x : *place); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
template <typename T> T __ldg(const T* pointer) { return *pointer; }
inline size_t __cvta_generic_to_shared(const void* pointer) { return emulator::shared_address(pointer); }
inline void* __cvta_shared_to_generic(size_t address) { return emulator::shared_at(address, 1); }
inline void __trap() { emulator::fail(emulator::kIllegalInstruction, "the kernel trapped"); }
// No time passes while a thread waits, since the emulator itself finds a wait that cannot end.
inline long long clock64() { return 0; }
inline void __syncthreads() { emulator::barrier(); }

using half = _Float16;
using __half = half;
struct alignas(4) __half2 {
  half x, y;
};
using half2 = __half2;
inline half __float2half(float x) { return x; }
inline half __float2half_rn(float x) { return x; }
inline float __half2float(half x) { return x; }
inline half2 __floats2half2_rn(float x, float y) { return {half(x), half(y)}; }
inline float2 __half22float2(half2 pair) { return {pair.x, pair.y}; }

#include "bfloat16.h"

#define HALF_FUNCTION(name, wide)              \
  inline half name(half x) { return wide(x); } \
  inline nv_bfloat16 name(nv_bfloat16 x) { return wide(x); }
HALF_FUNCTION(hexp, expf) HALF_FUNCTION(hlog, logf) HALF_FUNCTION(htanh, tanhf)
HALF_FUNCTION(hsqrt, sqrtf) HALF_FUNCTION(hsin, sinf) HALF_FUNCTION(hcos, cosf)
HALF_FUNCTION(hfloor, floorf) HALF_FUNCTION(hceil, ceilf) HALF_FUNCTION(htrunc, truncf)
HALF_FUNCTION(hrint, rintf) HALF_FUNCTION(__habs, fabsf)
template <typename T> bool __hgt(T a, T b) { return a > b; }
template <typename T> bool __hlt(T a, T b) { return a < b; }

namespace emulator {

inline void check_whole_warp(unsigned mask, int width = kWarp) {
  if (mask != ~0u || width != kWarp) fail(kIllegalInstruction, "only whole warps can meet here");
}

inline unsigned lane_number() {
  return (thread_index.x + block_size.x * (thread_index.y + block_size.y * thread_index.z)) % kWarp;
}

template <typename T> T argument(const void* bytes) {
  T value;
  return memcpy(&value, bytes, sizeof value), value;
}

template <typename T> constexpr bool is_pointer = false;
template <typename T> constexpr bool is_pointer<T*> = true;

template <auto Function, typename = decltype(Function)> struct Entry;
template <auto Function, typename... T> struct Entry<Function, void (*)(T...)> {
  template <unsigned... I> static void run(void** values) { Function(argument<T>(values[I])...); }

  static constexpr Kernel describe(unsigned most_threads, Dim cluster) {
    return {run<__integer_pack(sizeof...(T))...>, most_threads, cluster, sizeof...(T), {{sizeof(T), is_pointer<T>}...}};
  }
};

}  // namespace emulator

inline void __syncwarp(unsigned mask = ~0u) {
  emulator::check_whole_warp(mask);
  emulator::with_warp(nullptr, nullptr);
}

template <typename T> T __shfl_sync(unsigned mask, T value, int source, int width = emulator::kWarp) {
  emulator::check_whole_warp(mask, width);
  struct Lane {
    T value, result;
    unsigned source;
  } mine = {value, value, unsigned(source) % emulator::kWarp};
  emulator::with_warp(
      [](void** lanes) {
        for (int i = 0; i < emulator::kWarp; ++i) {
          Lane* lane = static_cast<Lane*>(lanes[i]);
          lane->result = static_cast<Lane*>(lanes[lane->source])->value;
        }
      },
      &mine);
  return mine.result;
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int distance, int width = emulator::kWarp) {
  return __shfl_sync(mask, value, emulator::lane_number() ^ distance, width);
}

#ifdef EMULATOR_COUNTS
// g++ calls these before each access, as it would those of an operating system's sanitiser.
#define HOOK extern "C" __attribute__((no_sanitize_address, noinline, visibility("hidden"))) void
#define HOOKS(suffix, bytes, ...)                                       \
  HOOK __asan_load##suffix##_noabort(void* at, ##__VA_ARGS__) {         \
    emulator::count_access(at, bytes, false, __builtin_return_address(0)); \
  }                                                                     \
  HOOK __asan_store##suffix##_noabort(void* at, ##__VA_ARGS__) {        \
    emulator::count_access(at, bytes, true, __builtin_return_address(0));  \
  }
HOOKS(1, 1) HOOKS(2, 2) HOOKS(4, 4) HOOKS(8, 8) HOOKS(16, 16) HOOKS(N, bytes, long bytes)
HOOK __asan_handle_no_return() {}
#endif

#include "ptx.h"
