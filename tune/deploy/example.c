/* Runs model.so once, with no Python:  ./example [NAME=SIZE...] [INPUT... [OUTPUT...]]
 *
 * Each file holds one tensor's raw elements in row-major order, as NumPy's tofile writes them.
 * With no files, the inputs are zeros. A module with ranges takes its sizes first, as in batch=3.
 * For one with state, the files may hold the tensors of several calls, one after another.
 * README.md has the line that builds this.
 */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <tvm/ffi/c_api.h>

#include "model.h"

#define ANY(type, field, value) ((TVMFFIAny){.type_index = kTVMFFI##type, .field = (value)})
#define INT(value) ANY(Int, v_int64, value)
#define TEXT(value) ANY(RawStr, v_c_str, value)
#define CALL(function, ...) \
  call(function, (TVMFFIAny[]){__VA_ARGS__}, sizeof((TVMFFIAny[]){__VA_ARGS__}) / sizeof(TVMFFIAny))

static void require(int condition, const char* subject, const char* problem) {
  if (condition) return;
  fprintf(stderr, "error: %s %s\n", subject, problem);
  exit(1);
}

/* The caller owns a result that is an object, and frees it by TVMFFIObjectDecRef. */
static TVMFFIAny call(void* function, TVMFFIAny* args, int count) {
  TVMFFIAny result = {0};
  if (TVMFFIFunctionCall(function, args, count, &result) != 0) {
    void* error;
    TVMFFIErrorMoveFromRaised(&error);
    require(0, "TVM says:", ((TVMFFIErrorCell*)((TVMFFIObject*)error + 1))->message.data);
  }
  return result;
}

static void* global(const char* name) {
  void* function = NULL;
  TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function);
  require(function != NULL, name, "is missing; link with -Wl,--no-as-needed -ltvm_runtime");
  return function;
}

static void* member(TVMFFIAny module, const char* name) {
  return CALL(global("ffi.ModuleGetFunction"), module, TEXT(name), ANY(Bool, v_int64, 1)).v_obj;
}

static TVMFFIAny allocate(const Tensor* spec) {
  TVMFFIAny sizes[MOST_AXES];
  for (int axis = 0; axis < spec->rank; axis++) sizes[axis] = INT(spec->shape[axis]);
  return CALL(global("runtime.TVMTensorAllocWithScope"),
              call(global("ffi.Shape"), sizes, spec->rank), ANY(DataType, v_dtype, spec->dtype),
              ANY(Device, v_device, device), (TVMFFIAny){0});
}

/* Counts the calls that an input's file holds. */
static long calls_in(const Tensor* spec, const char* path) {
  struct stat facts;
  require(!stat(path, &facts), path, "cannot be read");
  const long count = HAS_STATE && spec->bytes ? facts.st_size / spec->bytes : 1;
  require(count && facts.st_size == count * spec->bytes, path, "has the wrong size");
  return count;
}

static TVMFFIAny read_input(const Tensor* spec, const char* path, long turn) {
  char* bytes = calloc(spec->bytes + 1, 1);
  if (path) {
    FILE* file = fopen(path, "rb");
    require(file && !fseek(file, turn * spec->bytes, SEEK_SET), path, "cannot be read");
    require(fread(bytes, 1, spec->bytes, file) == spec->bytes, path, "cannot be read");
    fclose(file);
  }
  require(!spec->is_valid || spec->is_valid(bytes), spec->name, "has an index out of range");
  TVMFFIAny tensor = allocate(spec);
  CALL(global("runtime.TVMTensorCopyFromBytes"), tensor, ANY(OpaquePtr, v_ptr, bytes),
       INT(spec->bytes));
  free(bytes);
  return tensor;
}

/* Returns a tensor's elements, and gives the tensor up. */
static void* fetch(TVMFFIAny tensor, size_t size) {
  void* bytes = malloc(size + 1);
  CALL(global("runtime.TVMTensorCopyToBytes"), tensor, ANY(OpaquePtr, v_ptr, bytes), INT(size));
  TVMFFIObjectDecRef(tensor.v_obj);
  return bytes;
}

/* A session is an instance: it has state of its own, and shares the weights with the others. */
static TVMFFIAny open_session(TVMFFIAny library, TVMFFIAny machine) {
  const int defers_checks = 0;
  TVMFFIAny session =
      CALL(member(library, "fusetune_open"), machine, INT(device.device_id), INT(defers_checks));
  if (HAS_STATE) CALL(member(library, "fusetune_reset"), session);
  return session;
}

/* With ranges or state, and on a GPU, where each run is one launch of a graph. */
static void run_by_launcher(TVMFFIAny library, TVMFFIAny session, const Tensor* results,
                            TVMFFIAny* tensors) {
  /* The launcher finds the region of the ranges that holds the call. */
  const int variant = 0;
  /* The tensors may be other ones, of other sizes, in each run. A null stream is the default one. */
  TVMFFIAny args[3 + INPUTS + RESULTS] = {session, INT(variant), ANY(OpaquePtr, v_ptr, NULL)};
  for (int i = 0; i < RESULTS; i++) tensors[INPUTS + i] = allocate(&results[i]);
  memcpy(args + 3, tensors, (INPUTS + RESULTS) * sizeof(TVMFFIAny));
  call(member(library, "fusetune_run"), args, 3 + INPUTS + RESULTS);
  CALL(member(library, "fusetune_wait"), session);
}

/* For a stored module that has no launcher. Each thread needs its own machine. */
static void run_by_machine(TVMFFIAny machine, TVMFFIAny* tensors) {
  TVMFFIAny results = call(member(machine, FUNCTION), tensors, INPUTS);
  void* item = global("ffi.ArrayGetItem");
  /* The least and the greatest of each run of indices that the model has computed. */
  int64_t* ranges =
      CHECKS ? fetch(CALL(item, results, INT(RESULTS)), 2 * CHECKS * sizeof(int64_t)) : NULL;
  for (int i = 0; i < CHECKS; i++) {
    int is_inside = ranges[2 * i] >= checks[i].low && ranges[2 * i + 1] < checks[i].high;
    require(is_inside, checks[i].subject, "are out of range on these inputs");
  }
  free(ranges);
  for (int i = 0; i < RESULTS; i++) tensors[INPUTS + i] = CALL(item, results, INT(i));
  TVMFFIObjectDecRef(results.v_obj);
}

/* Reads the arguments that give sizes, and returns their count. */
static int read_sizes(char** arguments, int64_t* sizes) {
  int count = 0;
  for (int i = 0; i < RANGES; i++) sizes[i] = ranges[i].usual;
  for (; RANGES && arguments[count] && strchr(arguments[count], '='); count++) {
    char *text = arguments[count], *end = strrchr(text, '=');
    int i = 0;
    *end = 0;
    while (i < RANGES && strcmp(ranges[i].name, text)) i++;
    require(i < RANGES, "usage:", USAGE);
    sizes[i] = strtoll(end + 1, &end, 10);
    int is_inside = !*end && sizes[i] >= ranges[i].low && sizes[i] <= ranges[i].high &&
                    (sizes[i] - ranges[i].low) % ranges[i].step == 0;
    require(is_inside, "the module was built for", ranges[i].description);
  }
  return count;
}

static void write_outputs(const Tensor* results, TVMFFIAny* tensors, char** paths, long turn) {
  /* A result after the outputs has the true length of each one that has a `length_axis`. */
  int64_t* lengths =
      RESULTS > OUTPUTS ? fetch(tensors[INPUTS + RESULTS - 1], results[RESULTS - 1].bytes) : NULL;
  for (int i = 0, cut = 0; i < OUTPUTS; i++) {
    size_t size = results[i].bytes;
    void* bytes = fetch(tensors[INPUTS + i], size);
    const int axis = results[i].length_axis;
    if (axis >= 0) size = size / results[i].shape[axis] * lengths[cut++];
    if (paths) {
      const char* target = paths[i];
      FILE* file = fopen(target, turn ? "ab" : "wb");
      require(file && fwrite(bytes, 1, size, file) == size && !fclose(file), target, "is not written");
    }
    printf("%s: %zu bytes\n", outputs[i].name, size);
    free(bytes);
  }
  free(lengths);
}

int main(int argc, char** argv) {
  int64_t sizes[RANGES + 1];
  const int given = read_sizes(argv + 1, sizes);
  argc -= given, argv += given;
  Tensor specs[INPUTS + RESULTS], *results = specs + INPUTS;
  for (int i = 0; i < INPUTS + RESULTS; i++) specs[i] = i < INPUTS ? inputs[i] : outputs[i - INPUTS];
  resize(specs, sizes);
  require(argc == 1 || argc == 1 + INPUTS || argc == 1 + INPUTS + OUTPUTS, "usage:", USAGE);
  require(CAN_RUN, "this processor lacks", "the instruction set that the module was built for");
  /* TVM would use half of the CPUs, and pin this thread to the first. */
  setenv("TVM_NUM_THREADS", THREADS, 0);
  setenv("TVM_BIND_THREADS", "0", 0);

  char path[4096 + sizeof "model.so"] = {0};
  require(readlink("/proc/self/exe", path, 4096) > 0, "this program", "cannot find its folder");
  strcpy(strrchr(path, '/') + 1, "model.so");
  TVMFFIAny library = CALL(global("ffi.ModuleLoadFromFile"), TEXT(path));
  TVMFFIAny machine = call(member(library, "vm_load_executable"), NULL, 0);
  /* The 2 asks the machine to pool its memory. */
  TVMFFIAny devices[] = {INT(device.device_type), INT(device.device_id), INT(2),
                         INT(kDLCPU), INT(0), INT(2)};
  call(member(machine, "vm_initialization"), devices, device.device_type == kDLCPU ? 3 : 6);

  const long calls = argc > 1 && INPUTS ? calls_in(&specs[0], argv[1]) : 1;
  for (int i = 1; i < INPUTS && argc > 1; i++)
    require(calls_in(&specs[i], argv[1 + i]) == calls, argv[1 + i], "has the wrong size");
  const TVMFFIAny session = HAS_LAUNCHER ? open_session(library, machine) : INT(0);
  for (long turn = 0; turn < calls; turn++) {
    TVMFFIAny tensors[INPUTS + RESULTS];
    for (int i = 0; i < INPUTS; i++)
      tensors[i] = read_input(&specs[i], argc > 1 ? argv[1 + i] : NULL, turn);
    if (HAS_LAUNCHER) {
      run_by_launcher(library, session, results, tensors);
    } else {
      run_by_machine(machine, tensors);
    }
    for (int i = 0; i < INPUTS; i++) TVMFFIObjectDecRef(tensors[i].v_obj);
    write_outputs(results, tensors, argc > 1 + INPUTS ? argv + 1 + INPUTS : NULL, turn);
  }
  if (HAS_LAUNCHER) CALL(member(library, "fusetune_close"), session);
  return 0;
}
