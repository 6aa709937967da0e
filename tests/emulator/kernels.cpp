// Loading a module's kernels, and launching them.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string>

#include "driver.h"
#include "machine.h"

using namespace driver;

struct CUmod_st {
  void* library;
  CUcontext context;
  bool is_loaded = true;
};

struct CUfunc_st {
  const emulator::Kernel* kernel;
  CUmodule module;
  int most_shared_bytes = 48 << 10;
};

namespace {

// Has translate.py compile an image to a library beside it, and returns its exit status.
int translate(std::string path) {
  char* arguments[] = {std::getenv("EMULATOR_PYTHON"), const_cast<char*>("-IS"),
                       std::getenv("EMULATOR_TRANSLATOR"), path.data(), nullptr};
  std::vector<char*> variables;
  for (char** each = environ; *each; ++each)
    if (std::strncmp(*each, "LD_PRELOAD=", 11)) variables.push_back(*each);
  variables.push_back(nullptr);
  pid_t child;
  int status = -1;
  if (!posix_spawn(&child, arguments[0], nullptr, nullptr, arguments, variables.data()))
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {}
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

// The code and the memory must still be there when the kernel runs, which in a graph is much later.
CUresult execute(CUfunction function, emulator::Launch launch,
                 std::vector<std::vector<char>> values) {
  if (!function->module->is_loaded) return CUDA_ERROR_ILLEGAL_INSTRUCTION;
  std::vector<void*> pointers;
  for (unsigned i = 0; i < values.size(); ++i) {
    pointers.push_back(values[i].data());
    void* address = function->kernel->parameters[i].is_pointer ? *(void**)pointers[i] : nullptr;
    if (address && !is_reachable(address, function->module->context)) {
      std::fprintf(stderr, "emulator: argument %u is not memory of the kernel's GPU\n", i);
      return CUDA_ERROR_ILLEGAL_ADDRESS;
    }
  }
  launch.arguments = pointers.data();
  return CUresult(emulator::run(launch));
}

}  // namespace

// An image is a fat binary, and then its source, which is what runs here.
CUresult cuModuleLoadData(CUmodule* module, const void* data) {
  ENTER;
  TRY(check_unsafe());
  const char* image = static_cast<const char*>(data);
  uint64_t size;
  std::memcpy(&size, image + 8, sizeof size);
  if (std::memcmp(image, "\x50\xED\x55\xBA", 4)) return CUDA_ERROR_INVALID_IMAGE;
  size += 16 + std::strlen(image + 16 + size);
  std::string path = std::string(std::getenv("EMULATOR_FOLDER")) + "/image-XXXXXX";
  FILE* file = fdopen(mkstemp(path.data()), "w");
  if (!file) return CUDA_ERROR_OUT_OF_MEMORY;
  std::fwrite(image, 1, size, file);
  std::fclose(file);
  const int status = translate(path);
  void* library = status ? nullptr : dlopen((path + ".so").c_str(), RTLD_NOW);
  unlink(path.c_str());
  unlink((path + ".so").c_str());
  trace(current->hardware ? "code on GPU 1" : "code on GPU 0");
  if (library) return *module = new CUmod_st{library, current}, CUDA_SUCCESS;
  return status == 2   ? CUDA_ERROR_NO_BINARY_FOR_GPU
         : status == 3 ? CUDA_ERROR_UNSUPPORTED_PTX_VERSION
                       : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER;
  TRY(check_unsafe());
  finish_all(module->context);
  return module->is_loaded = false, current->fault;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  void* kernel = dlsym(module->library, (std::string("emulated_") + name).c_str());
  if (!kernel) return CUDA_ERROR_NOT_FOUND;
  return *function = new CUfunc_st{static_cast<emulator::Kernel*>(kernel), module}, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  const int reserved = setting("EMULATOR_ARCHITECTURE") >= 80 ? 1024 : 0;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
      value > (setting("EMULATOR_SHARED_KIB") << 10) - reserved)
    return CUDA_ERROR_INVALID_VALUE;
  return function->most_shared_bytes = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  ENTER_QUEUE;
  const emulator::Kernel* kernel = function->kernel;
  const emulator::Dim grid = {config->gridDimX, config->gridDimY, config->gridDimZ};
  const emulator::Dim block = {config->blockDimX, config->blockDimY, config->blockDimZ};
  const size_t threads = size_t(block.x) * block.y * block.z;
  CUstream stream = named(config->hStream);
  if (stream->context != function->module->context) return CUDA_ERROR_INVALID_HANDLE;
  if (!threads || threads > kernel->most_threads || !grid.x || !grid.y || !grid.z ||
      grid.y > 65535 || grid.z > 65535 || int(config->sharedMemBytes) > function->most_shared_bytes)
    return CUDA_ERROR_INVALID_VALUE;
  emulator::Launch launch = {kernel->run, nullptr, grid, block, config->sharedMemBytes};
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      return CUDA_ERROR_NOT_SUPPORTED;
    launch.is_dependent = config->attrs[i].value.programmaticStreamSerializationAllowed;
  }
  std::vector<std::vector<char>> values;
  for (unsigned i = 0; i < kernel->count; ++i) {
    const char* value = static_cast<char*>(arguments[i]);
    values.emplace_back(value, value + kernel->parameters[i].bytes);
  }
  trace(!stream->capture ? "launch" : launch.is_dependent ? "dependent node" : "node");
  return submit(stream, [=] { stream->context->fault = execute(function, launch, values); });
}

extern "C" int emulator_has_no_tensor_maps() asm("cuTensorMapEncodeTiled");
int emulator_has_no_tensor_maps() { return CUDA_ERROR_NOT_SUPPORTED; }
