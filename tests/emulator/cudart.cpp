// What TVM asks of CUDA's runtime. The driver is preloaded, so these answer for the real libcudart.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "driver.h"

using namespace driver;

namespace {

// The device that the runtime takes when the thread has no context.
thread_local int chosen = 0;

void bind_context() {
  if (!current && !contexts().empty()) current = contexts()[chosen];
}

}  // namespace

extern "C" {

// A CUDA build of torch must go on finding no GPU, since it would need far more than is here.
int cudaGetDeviceCount(int* count) {
  Dl_info caller;
  const bool is_tvm = dladdr(__builtin_return_address(0), &caller) &&
                      std::strstr(caller.dli_fname, "libtvm_runtime_cuda");
  return (*count = is_tvm ? contexts().size() : 0) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

int cudaGetDevice(int* number) {
  const auto& all = contexts();
  *number = current ? std::find(all.begin(), all.end(), current) - all.begin() : chosen;
  return CUDA_SUCCESS;
}

int cudaSetDevice(int number) {
  TRY(cuDevicePrimaryCtxRetain(&current, number));
  return chosen = number, CUDA_SUCCESS;
}

int cudaGetLastError() { return current ? current->fault : CUDA_SUCCESS; }
int cudaPeekAtLastError() { return cudaGetLastError(); }

int cudaMemGetInfo(size_t* free, size_t* total) {
  return *free = *total = size_t(16) << 30, CUDA_SUCCESS;
}

int cudaDeviceGetAttribute(int* value, CUdevice_attribute attribute, int number) {
  return cuDeviceGetAttribute(value, attribute, number);
}

int cudaMalloc(CUdeviceptr* memory, size_t bytes) {
  return bind_context(), *memory = 0, bytes ? cuMemAlloc(memory, bytes) : CUDA_SUCCESS;
}

int cudaFree(CUdeviceptr memory) { return bind_context(), memory ? cuMemFree(memory) : CUDA_SUCCESS; }

int cudaMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, int, CUstream stream) {
  return bind_context(), bytes ? cuMemcpyAsync(target, source, bytes, stream) : CUDA_SUCCESS;
}

int cudaStreamCreateWithFlags(CUstream* stream, unsigned flags) {
  return bind_context(), cuStreamCreate(stream, flags);
}

int cudaStreamSynchronize(CUstream stream) { return bind_context(), cuStreamSynchronize(stream); }
int cudaStreamDestroy(CUstream stream) { return bind_context(), cuStreamDestroy(stream); }

int cudaStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return bind_context(), cuStreamWaitEvent(stream, event, flags);
}

int cudaEventCreate(CUevent* event) { return bind_context(), cuEventCreate(event, 0); }
int cudaEventRecord(CUevent event, CUstream stream) { return bind_context(), cuEventRecord(event, stream); }
int cudaEventSynchronize(CUevent event) { return bind_context(), cuEventSynchronize(event); }
int cudaEventDestroy(CUevent event) { return cuEventDestroy(event); }

int cudaEventElapsedTime(float* milliseconds, CUevent start, CUevent stop) {
  return bind_context(), cuEventElapsedTime(milliseconds, start, stop);
}

}  // extern "C"
