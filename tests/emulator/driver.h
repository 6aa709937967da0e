// The state of the stand-in for libcuda.so.1, which the .cpp files of the driver share.
//
// Work on a stream is put off until something waits for it, so a missing wait gives stale data.
// As on a GPU, every call on a device fails once one of its kernels has faulted.
#pragma once
#include <cuda.h>

#include <chrono>
#include <cstdlib>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "machine.h"

using Work = std::function<void()>;

struct CUgraph_st {
  CUcontext context;
  std::vector<Work> nodes;  // What was captured, in order.
  std::vector<std::shared_ptr<CUgraphNode_st>> added;
  std::vector<std::shared_ptr<void>> objects;  // The user's, which die with their last holder.
};

struct Capture {
  CUgraph graph;
  cuuint64_t id;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  bool is_invalid = false;
};

struct CUstream_st {
  CUcontext context;
  std::deque<Work> work;
  size_t submitted = 0, done = 0;
  std::unique_ptr<Capture> capture;
  bool is_destroyed = false;
  std::weak_ptr<struct QueuedLaunch> last_launch;  // Unless other work was queued after it.
};

// A device, and its primary context. The first stream is its default one.
struct CUctx_st {
  int hardware;  // Its number, whatever CUDA_VISIBLE_DEVICES says.
  std::deque<CUstream_st> streams;
  CUresult fault = CUDA_SUCCESS;
};

struct CUmod_st {
  void* library;
  CUcontext context;
  bool is_loaded = true;
};

struct CUfunc_st {
  const emulator::Kernel* kernel;
  CUmodule module;
  int most_shared_bytes = 48 << 10;
  bool allows_large_clusters = false;
};

namespace driver {

extern std::recursive_mutex& mutex;
extern thread_local CUcontext current;

inline int setting(const char* name) { return std::getenv(name) ? std::atoi(std::getenv(name)) : 0; }

// With `run.py --idle`, a call that would queue or await work only returns.
extern const bool is_idle;

// Adds a line to the file that EMULATOR_TRACE names.
void trace(const char* event);

const std::vector<CUcontext>& contexts();
CUstream named(CUstream stream);
CUresult submit(CUstream stream, Work work);
CUresult finish(CUstream stream, size_t ticket);
CUresult finish_all(CUcontext context);

// Checks the nodes that were added to a graph, and appends their work to that of its `nodes`.
CUresult order_nodes(CUgraph_st& graph);
// Checks a node's new parameters, and gives the work that puts them in place.
CUresult change_node(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS& given, Work& change);

// Spoils the capture on a stream, and returns the status of the call that did so.
CUresult invalidate(CUstream stream, CUresult status = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
// Fails if a capture forbids this thread "potentially unsafe" calls: waits, allocations and loads.
CUresult check_unsafe();
// Whether a kernel of this context may use an address, and so many bytes from it.
bool is_reachable(const void* address, CUcontext context, size_t bytes = 0);
// How much of a GPU's allocation lies from this address on. For any other memory, nothing.
size_t device_bytes_from(const void* address);

}  // namespace driver

#define TRY(call) \
  if (CUresult status = (call)) return status

#define ENTER                                                  \
  std::lock_guard<std::recursive_mutex> lock(driver::mutex);   \
  if (!driver::current) return CUDA_ERROR_INVALID_CONTEXT;     \
  TRY(driver::current->fault)

#define ENTER_QUEUE                         \
  if (driver::is_idle) return CUDA_SUCCESS; \
  ENTER
