// A launch's or a node's checks and attributes, and how a dependent one overlaps the launch ahead of it.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <set>
#include <string>
#include <utility>

#include "driver.h"
#include "multiprocessor.h"

using namespace driver;
using emulator::Dim;

// The start of each of a launch's tensors, as it was at some time.
using Snapshot = std::vector<std::pair<char*, std::vector<char>>>;

struct QueuedLaunch {
  CUfunction function;
  emulator::Launch launch;
  std::vector<std::vector<char>> values;
  bool is_dependent = false, has_dependent = false;
  std::shared_ptr<QueuedLaunch> ahead;
  Snapshot before;  // Kept only for a dependent launch to see.
};

struct CUgraphNode_st {
  std::shared_ptr<QueuedLaunch> launch;
  std::vector<CUgraphNode> dependencies;
};

namespace {

constexpr size_t kWatchedBytes = 1 << 20;

void* pointer_argument(const QueuedLaunch& queued, unsigned i) {
  return queued.function->kernel->parameters[i].is_pointer ? *(void**)queued.values[i].data() : nullptr;
}

Snapshot take_snapshot(const QueuedLaunch& queued) {
  Snapshot snapshot;
  for (unsigned i = 0; i < queued.values.size(); ++i) {
    char* start = static_cast<char*>(pointer_argument(queued, i));
    const size_t bytes = std::min(device_bytes_from(start), kWatchedBytes);
    if (bytes) snapshot.emplace_back(start, std::vector<char>(start, start + bytes));
  }
  return snapshot;
}

// Puts a snapshot back, and returns one of what that overwrote.
Snapshot restore(const Snapshot& snapshot) {
  Snapshot replaced;
  for (auto& [start, bytes] : snapshot)
    replaced.emplace_back(start, std::vector<char>(start, start + bytes.size()));
  for (auto& [start, bytes] : snapshot) std::memcpy(start, bytes.data(), bytes.size());
  return replaced;
}

// Takes back what the launch ahead wrote, and returns the function that writes it again.
std::function<bool()> overlap(const QueuedLaunch& queued) {
  if (!queued.ahead) return [] { return true; };
  Snapshot finished = restore(std::exchange(queued.ahead->before, {}));
  return [&queued, finished = std::move(finished), early = take_snapshot(queued)] {
    const bool is_unchanged = early == take_snapshot(queued);
    return restore(finished), is_unchanged;
  };
}

// The code and the memory must still be there when the kernel runs, which in a graph is much later.
CUresult execute(QueuedLaunch& queued) {
  const CUmodule module = queued.function->module;
  if (!module->is_loaded) return CUDA_ERROR_ILLEGAL_INSTRUCTION;
  std::vector<void*> pointers;
  for (unsigned i = 0; i < queued.values.size(); ++i) {
    pointers.push_back(queued.values[i].data());
    void* address = pointer_argument(queued, i);
    if (address && !is_reachable(address, module->context)) {
      std::fprintf(stderr, "emulator: argument %u is not memory of the kernel's GPU\n", i);
      return CUDA_ERROR_ILLEGAL_ADDRESS;
    }
  }
  emulator::Launch launch = queued.launch;
  launch.arguments = pointers.data();
  launch.is_reversed = setting("EMULATOR_REVERSES");
  if (setting("EMULATOR_TRACES_GRIDS"))
    trace(("grid " + std::to_string(launch.grid.count()) + " " + std::to_string(launch.block.count())).c_str());
  launch.is_global = [=](const void* start, size_t bytes) {
    return is_reachable(start, module->context, bytes);
  };
  if (queued.has_dependent) queued.before = take_snapshot(queued);
  if (queued.is_dependent) launch.finish_launch_ahead = overlap(queued);
  const CUresult fault = CUresult(emulator::run(launch));
  if (const std::string counts = emulator::take_counts(); setting("EMULATOR_COUNTS")) trace(counts.c_str());
  return fault;
}

CUresult apply(const CUlaunchAttribute& attribute, QueuedLaunch& queued) {
  const auto& value = attribute.value;
  switch (attribute.id) {
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
      return queued.is_dependent = value.programmaticStreamSerializationAllowed, CUDA_SUCCESS;
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
      queued.launch.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
      return CUDA_SUCCESS;
    case CU_LAUNCH_ATTRIBUTE_IGNORE:
    case CU_LAUNCH_ATTRIBUTE_PRIORITY:
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
    case CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION:
    case CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
      return CUDA_SUCCESS;
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

CUresult check_cluster(const emulator::Launch& launch, CUfunction function) {
  const Dim grid = launch.grid, size = launch.cluster, fixed = function->kernel->cluster;
  const size_t most = setting("EMULATOR_ARCHITECTURE") < 90 ? 1 : function->allows_large_clusters ? 16 : 8;
  const bool fits = size.count() && size.count() <= most && grid.x % size.x == 0 &&
                    grid.y % size.y == 0 && grid.z % size.z == 0;
  const bool agrees = !fixed.count() || !std::memcmp(&fixed, &size, sizeof size);
  return fits && agrees ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CLUSTER_SIZE;
}

CUresult describe(CUfunction function, Dim grid, Dim block, unsigned shared_bytes, void** arguments,
                  std::shared_ptr<QueuedLaunch>& queued) {
  const emulator::Kernel* kernel = function->kernel;
  if (!block.count() || block.count() > kernel->most_threads || !grid.count() || grid.y > 65535 ||
      grid.z > 65535 || int(shared_bytes) > function->most_shared_bytes)
    return CUDA_ERROR_INVALID_VALUE;
  const Dim cluster = kernel->cluster.count() ? kernel->cluster : Dim{1, 1, 1};
  queued = std::make_shared<QueuedLaunch>(
      QueuedLaunch{function, {kernel->run, nullptr, grid, block, cluster, shared_bytes}});
  for (unsigned i = 0; i < kernel->count; ++i) {
    const char* value = static_cast<char*>(arguments[i]);
    queued->values.emplace_back(value, value + kernel->parameters[i].bytes);
  }
  return CUDA_SUCCESS;
}

CUresult append(CUgraphNode node, CUgraph_st& graph, std::set<CUgraphNode>& seen) {
  if (!seen.insert(node).second) return CUDA_SUCCESS;
  for (CUgraphNode each : node->dependencies) TRY(append(each, graph, seen));
  TRY(check_cluster(node->launch->launch, node->launch->function));
  trace(node->launch->is_dependent ? "dependent node" : "node");
  graph.nodes.push_back(
      [context = graph.context, queued = node->launch] { context->fault = execute(*queued); });
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  ENTER_QUEUE;
  const Dim grid = {config->gridDimX, config->gridDimY, config->gridDimZ};
  const Dim block = {config->blockDimX, config->blockDimY, config->blockDimZ};
  CUstream stream = named(config->hStream);
  if (stream->context != function->module->context) return CUDA_ERROR_INVALID_HANDLE;
  std::shared_ptr<QueuedLaunch> queued;
  TRY(describe(function, grid, block, config->sharedMemBytes, arguments, queued));
  for (unsigned i = 0; i < config->numAttrs; ++i) TRY(apply(config->attrs[i], *queued));
  TRY(check_cluster(queued->launch, function));
  if (queued->is_dependent && (queued->ahead = stream->last_launch.lock()))
    queued->ahead->has_dependent = true;
  trace(!stream->capture ? "launch" : queued->is_dependent ? "dependent node" : "node");
  TRY(submit(stream, [=] { stream->context->fault = execute(*queued); }));
  return stream->last_launch = queued, CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* given) {
  ENTER;
  if (graph->context != given->func->module->context) return CUDA_ERROR_INVALID_HANDLE;
  const Dim grid = {given->gridDimX, given->gridDimY, given->gridDimZ};
  const Dim block = {given->blockDimX, given->blockDimY, given->blockDimZ};
  std::shared_ptr<QueuedLaunch> queued;
  TRY(describe(given->func, grid, block, given->sharedMemBytes, given->kernelParams, queued));
  *node = new CUgraphNode_st{queued, {dependencies, dependencies + count}};
  return graph->added.emplace_back(*node), CUDA_SUCCESS;
}

CUresult driver::change_node(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS& given, Work& change) {
  const Dim grid = {given.gridDimX, given.gridDimY, given.gridDimZ};
  const Dim block = {given.blockDimX, given.blockDimY, given.blockDimZ};
  std::shared_ptr<QueuedLaunch> next;
  TRY(describe(given.func, grid, block, given.sharedMemBytes, given.kernelParams, next));
  change = [own = node->launch, next] {
    next->launch.cluster = own->launch.cluster;
    own->function = next->function, own->launch = next->launch, own->values = next->values;
  };
  return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID id,
                                       const CUkernelNodeAttrValue* value) {
  ENTER;
  if (id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) return CUDA_ERROR_INVALID_VALUE;
  return apply({id, {}, *value}, *node->launch);
}

CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData* edges, size_t count) {
  ENTER;
  for (size_t i = 0; i < count; ++i) {
    const CUgraphEdgeData edge = edges ? edges[i] : CUgraphEdgeData{};
    const bool overlaps = edge.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    auto& known = to[i]->dependencies;
    if (edge.to_port || edge.from_port != (overlaps ? CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC : 0) ||
        std::count(known.begin(), known.end(), from[i]))
      return CUDA_ERROR_INVALID_VALUE;
    known.push_back(from[i]);
    if (!overlaps) continue;
    to[i]->launch->ahead = from[i]->launch;
    to[i]->launch->is_dependent = from[i]->launch->has_dependent = true;
  }
  return CUDA_SUCCESS;
}

// The last comes first, as far as the edges allow, so that a missing one gives a wrong result.
CUresult driver::order_nodes(CUgraph_st& graph) {
  std::set<CUgraphNode> seen;
  for (auto each = graph.added.rbegin(); each != graph.added.rend(); ++each)
    TRY(append(each->get(), graph, seen));
  return CUDA_SUCCESS;
}
