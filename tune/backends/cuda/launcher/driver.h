/* NVIDIA's driver, found at run time so that a module links where there is none. */
#include <cuda.h>
#include <dlfcn.h>

#include "errors.h"

/* Every driver for CUDA 12 or later has these. */
#define DRIVER_FUNCTIONS(X)                                                                      \
  X(cuCtxGetCurrent) X(cuCtxSetCurrent) X(cuDeviceGet) X(cuDevicePrimaryCtxRetain)               \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventSynchronize)                      \
  X(cuFuncSetAttribute) X(cuGetErrorName) X(cuGraphAddKernelNode) X(cuGraphCreate)               \
  X(cuGraphDestroy) X(cuGraphExecDestroy) X(cuGraphExecKernelNodeSetParams)                      \
  X(cuGraphInstantiate) X(cuGraphKernelNodeSetAttribute)                                         \
  X(cuGraphLaunch) X(cuGraphRetainUserObject) X(cuLaunchKernelEx) X(cuMemAlloc) X(cuMemFree)     \
  X(cuMemFreeHost) X(cuMemHostAlloc) X(cuMemHostGetDevicePointer) X(cuMemcpyAsync)               \
  X(cuMemsetD8Async) X(cuModuleGetFunction) X(cuModuleLoadData) X(cuModuleUnload)                \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamWaitEvent)               \
  X(cuTensorMapEncodeIm2col) X(cuTensorMapEncodeTiled) X(cuThreadExchangeStreamCaptureMode)      \
  X(cuUserObjectCreate)

/* cuda.h turns some of these names into versioned ones, so each is expanded before it is quoted. */
#define QUOTED(name) #name
#define DECLARE(name) __typeof__(name)* name;
#define FIND(name) \
  if (!(driver.name = dlsym(library, QUOTED(name)))) return fail(GPU, "no driver has " QUOTED(name));

static struct {
  DRIVER_FUNCTIONS(DECLARE)
  /* The headers of CUDA 12 and 13 name different versions of these. `add_edges` is from 12.3 on. */
  CUresult (*capture_info)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                           const CUgraphNode**, size_t*);
  CUresult (*add_edges)(CUgraph, const CUgraphNode*, const CUgraphNode*, const CUgraphEdgeData*,
                        size_t);
} driver;

/* The kind of the GPU's own errors. */
#define GPU "RuntimeError"

#define CUDA(name, ...) TRY(checked(#name, driver.name(__VA_ARGS__)))

static int checked(const char* function, CUresult status) {
  const char* name = NULL;
  if (status == CUDA_SUCCESS) return 0;
  driver.cuGetErrorName(status, &name);
  return fail(GPU, "%s gave %s", function, name ? name : "an unknown error");
}

static int find_driver(void) {
  if (driver.cuUserObjectCreate) return 0; /* The last to be found. */
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return fail(GPU, "there is no NVIDIA driver (libcuda.so.1)");
  driver.add_edges = dlsym(library, "cuGraphAddDependencies_v2");
  driver.capture_info = dlsym(library, "cuStreamGetCaptureInfo_v2");
  if (!driver.capture_info) return fail(GPU, "no driver has cuStreamGetCaptureInfo_v2");
  DRIVER_FUNCTIONS(FIND)
  return 0;
}

/* A thread's context, and what it may do while a stream is being captured. */
typedef struct {
  CUcontext context;
  CUstreamCaptureMode mode;
} Standing;

/* Gives the thread a standing, and returns the one that it had. */
static Standing swap_standing(Standing wanted) {
  Standing previous = {NULL, wanted.mode};
  driver.cuCtxGetCurrent(&previous.context);
  if (previous.context != wanted.context) driver.cuCtxSetCurrent(wanted.context);
  driver.cuThreadExchangeStreamCaptureMode(&previous.mode);
  return previous;
}

/* In the relaxed mode, waiting, allocating and loading code spoil no capture of any thread's. */
static Standing enter(CUcontext context) {
  return swap_standing((Standing){context, CU_STREAM_CAPTURE_MODE_RELAXED});
}
