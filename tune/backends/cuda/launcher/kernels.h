/* Loads the kernels, and turns each launch of a host function into a launch or a graph's node.
 *
 * Graphs are built node by node. Capturing a stream would be shorter, but while any stream is being
 * captured, another thread's wait for the whole device fails.
 */
#include <pthread.h>
#include <stdlib.h>
#include <tvm/ffi/extra/c_env_api.h>

#define PORTABLE_CLUSTER 8
#define DEFAULT_SHARED_BYTES (48 << 10)

/* imports.py writes these, in the order of their names. An image is loaded as its `owner`'s. */
typedef struct {
  const char *name, *image;
  int64_t bytes, owner;
} Kernel;
extern const Kernel fusetune_kernels[] __attribute__((visibility("hidden")));
extern const int64_t fusetune_kernel_count __attribute__((visibility("hidden")));
extern void* __tvm_ffi__library_ctx __attribute__((weak));

typedef struct {
  CUmodule module;
  CUfunction function;
  unsigned shared_bytes;
  int allows_large_clusters;
} Loaded;

/* The kernels on one GPU, which all its sessions share. Each is loaded at its first use. */
typedef struct Code {
  struct Code* next;
  int gpu, users;
  Loaded loaded[];
} Code;

static Code* codes;
static pthread_mutex_t codes_lock = PTHREAD_MUTEX_INITIALIZER;

static Code* share_code(int gpu) {
  pthread_mutex_lock(&codes_lock);
  Code* code = codes;
  while (code && code->gpu != gpu) code = code->next;
  if (!code && (code = calloc(1, sizeof(Code) + fusetune_kernel_count * sizeof(Loaded)))) {
    code->next = codes;
    code->gpu = gpu;
    codes = code;
  }
  if (code) code->users++;
  pthread_mutex_unlock(&codes_lock);
  return code;
}

static void leave_code(Code* code) {
  pthread_mutex_lock(&codes_lock);
  if (!--code->users) {
    Code** link = &codes;
    while (*link != code) link = &(*link)->next;
    *link = code->next;
    for (int i = 0; i < fusetune_kernel_count; i++)
      if (code->loaded[i].module) driver.cuModuleUnload(code->loaded[i].module);
    free(code);
  }
  pthread_mutex_unlock(&codes_lock);
}

/* In the file, an image may start at any byte. */
static int load_image(const Kernel* kernel, CUmodule* module) {
  void* aligned = malloc(kernel->bytes);
  if (!aligned) return fail(GPU, "the host is out of memory");
  CUmodule loaded;
  CUresult status = driver.cuModuleLoadData(&loaded, memcpy(aligned, kernel->image, kernel->bytes));
  free(aligned);
  if (!status) *module = loaded;
  return checked("cuModuleLoadData", status);
}

/* One launch, as a host function has described it. */
typedef struct {
  CUfunction function;
  unsigned blocks[3], threads[3], cluster[3], shared_bytes;
  int has_cluster, is_dependent;
  void** arguments;
} Launch;

static int prepare(Code* code, const Kernel* kernel, Launch* launch) {
  Loaded *own = &code->loaded[kernel - fusetune_kernels], *owner = &code->loaded[kernel->owner];
  if (!owner->module) TRY(load_image(kernel, &owner->module));
  if (!own->function) CUDA(cuModuleGetFunction, &own->function, owner->module, kernel->name);
  if (launch->shared_bytes >= DEFAULT_SHARED_BYTES && launch->shared_bytes > own->shared_bytes) {
    CUDA(cuFuncSetAttribute, own->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
         launch->shared_bytes);
    own->shared_bytes = launch->shared_bytes;
  }
  const unsigned* cluster = launch->cluster;
  if (cluster[0] * cluster[1] * cluster[2] > PORTABLE_CLUSTER && !own->allows_large_clusters) {
    CUDA(cuFuncSetAttribute, own->function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
    own->allows_large_clusters = 1;
  }
  launch->function = own->function;
  return 0;
}

/* Where this thread's launches go. With `ready`, each replaces the next of its `nodes`. With only a
 * `graph`, each becomes a new one of those. Else they go onto `stream`. */
typedef struct {
  Code* code;
  CUstream stream;
  CUgraph graph;
  CUgraphExec ready;
  CUgraphNode* nodes;
  int next;
  int is_refused; /* The driver would not take a node. */
} Destination;

static _Thread_local Destination* destination;

static CUlaunchAttributeValue cluster_of(const Launch* launch) {
  const unsigned* size = launch->cluster;
  return (CUlaunchAttributeValue){.clusterDim = {size[0], size[1], size[2]}};
}

static int launch_on(CUstream stream, const Launch* launch) {
  const unsigned *blocks = launch->blocks, *threads = launch->threads;
  CUlaunchAttribute attributes[2];
  CUlaunchConfig config = {blocks[0],  blocks[1],  blocks[2],            threads[0], threads[1],
                           threads[2], launch->shared_bytes, stream, attributes};
  if (launch->has_cluster)
    attributes[config.numAttrs++] =
        (CUlaunchAttribute){CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = cluster_of(launch)};
  if (launch->is_dependent)
    attributes[config.numAttrs++] =
        (CUlaunchAttribute){CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                            .value.programmaticStreamSerializationAllowed = 1};
  CUDA(cuLaunchKernelEx, &config, launch->function, launch->arguments, NULL);
  return 0;
}

static CUDA_KERNEL_NODE_PARAMS as_node(const Launch* launch) {
  const unsigned *blocks = launch->blocks, *threads = launch->threads;
  return (CUDA_KERNEL_NODE_PARAMS){
      launch->function, blocks[0],  blocks[1],            blocks[2],        threads[0],
      threads[1],       threads[2], launch->shared_bytes, launch->arguments};
}

static int replace_node(Destination* to, const Launch* launch) {
  const CUDA_KERNEL_NODE_PARAMS parameters = as_node(launch);
  CUDA(cuGraphExecKernelNodeSetParams, to->ready, to->nodes[to->next++], &parameters);
  return 0;
}

/* A dependent launch is an edge of a kind of its own. Without that, a plain edge is still right. */
static int add_node(Destination* to, const Launch* launch) {
  CUgraphNode node, *nodes = realloc(to->nodes, (to->next + 1) * sizeof node);
  if (!nodes) return fail(GPU, "the host is out of memory");
  to->nodes = nodes;
  const CUgraphNode* last = to->next ? &nodes[to->next - 1] : NULL;
  const CUDA_KERNEL_NODE_PARAMS parameters = as_node(launch);
  const int overlaps = last && launch->is_dependent && driver.add_edges;
  CUDA(cuGraphAddKernelNode, &node, to->graph, overlaps ? NULL : last, last && !overlaps, &parameters);
  const CUlaunchAttributeValue cluster = cluster_of(launch);
  if (launch->has_cluster)
    CUDA(cuGraphKernelNodeSetAttribute, node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &cluster);
  const CUgraphEdgeData edge = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
  if (overlaps) CUDA(add_edges, to->graph, last, &node, &edge, 1);
  nodes[to->next++] = node;
  return 0;
}

/* own_launches.py has the letters. The host is little-endian, so a narrow integer is in place. */
static void describe(Launch* launch, const char* letters, TVMFFIAny* values) {
  void** argument = launch->arguments;
  for (const char* letter = letters; *letter; letter++) {
    if (*letter == 'd') {
      launch->is_dependent = 1;
      continue;
    }
    TVMFFIAny* value = values++;
    const unsigned extent = value->v_int64 > 1 ? value->v_int64 : 1;
    switch (*letter) {
      case 'X' ... 'Z': launch->blocks[*letter - 'X'] = extent; break;
      case 'x' ... 'z': launch->threads[*letter - 'x'] = extent; break;
      case '0' ... '2': launch->cluster[*letter - '0'] = extent, launch->has_cluster = 1; break;
      case 's': launch->shared_bytes = value->v_int64; break;
      case 'm': *argument++ = value->v_ptr; break;
      case 'f': *argument++ = memcpy(&value->v_int64, &(float){value->v_float64}, 4); break;
      default: *argument++ = &value->v_int64;
    }
  }
}

static int by_name(const void* name, const void* kernel) {
  return strcmp(name, ((const Kernel*)kernel)->name);
}

/* (kernel, letters, values...). Under TVM's machine there is no session, and TVM launches. */
__attribute__((visibility("hidden"))) int fusetune_launch(const TVMFFIAny* args, int32_t count,
                                                          TVMFFIAny* result) {
  const char* name = args[0].v_c_str;
  TVMFFIAny values[count];
  memcpy(values, args + 2, (count - 2) * sizeof *args);
  if (!destination) {
    void* function;
    TRY(TVMFFIEnvModLookupFromImports(__tvm_ffi__library_ctx, name, &function));
    return TVMFFIFunctionCall(function, values, count - 2, result);
  }
  void* arguments[count];
  Launch launch = {NULL, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}, .arguments = arguments};
  describe(&launch, args[1].v_c_str, values);
  const Kernel* kernel =
      bsearch(name, fusetune_kernels, fusetune_kernel_count, sizeof(Kernel), by_name);
  if (!kernel) return fail(GPU, "the module has no kernel %s", name);
  pthread_mutex_lock(&codes_lock);
  int status = prepare(destination->code, kernel, &launch);
  pthread_mutex_unlock(&codes_lock);
  TRY(status);
  if (!destination->graph) return launch_on(destination->stream, &launch);
  return (destination->is_refused = (destination->ready ? replace_node : add_node)(destination, &launch));
}
