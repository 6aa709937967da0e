// Stream capture and whole graphs, by the rules in cuda.h. A node keeps the addresses it was given.
#include <algorithm>

#include "driver.h"

using namespace driver;

struct CUgraphExec_st {
  std::shared_ptr<CUgraph_st> graph;
  CUstream last_stream = nullptr;
  size_t last_ticket = 0;
  std::vector<Work> changes;  // Those since its last launch, which must not see them.
};

struct CUuserObject_st {
  std::shared_ptr<void> object;
};

namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool forbids_unsafe_calls(const Capture& capture) {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  if (capture.thread == std::this_thread::get_id())
    return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == capture.mode;
}

}  // namespace

CUresult driver::invalidate(CUstream stream, CUresult status) {
  return stream->capture->is_invalid = true, status;
}

CUresult driver::check_unsafe() {
  CUresult status = CUDA_SUCCESS;
  for (CUcontext context : contexts())
    for (auto& stream : context->streams)
      if (stream.capture && forbids_unsafe_calls(*stream.capture)) status = invalidate(&stream);
  return status;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, thread_mode), CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  ENTER;
  static cuuint64_t captures;
  if (named(stream) != stream) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
  trace("capture");
  stream->last_launch.reset();
  stream->capture.reset(
      new Capture{new CUgraph_st{stream->context}, ++captures, mode, std::this_thread::get_id()});
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  ENTER;
  *graph = nullptr;
  if (!named(stream)->capture) return CUDA_ERROR_ILLEGAL_STATE;
  stream->last_launch.reset();
  const auto capture = std::move(stream->capture);
  std::unique_ptr<CUgraph_st> captured(capture->graph);
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
      capture->thread != std::this_thread::get_id())
    return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
  if (capture->is_invalid) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  return *graph = captured.release(), CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* state) {
  ENTER;
  const auto& capture = named(stream)->capture;
  *state = !capture              ? CU_STREAM_CAPTURE_STATUS_NONE
           : capture->is_invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                 : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* state, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode**, const CUgraphEdgeData**,
                                size_t*) {
  ENTER;
  TRY(cuStreamIsCapturing(stream, state));
  if (*state == CU_STREAM_CAPTURE_STATUS_ACTIVE)
    *id = stream->capture->id, *graph = stream->capture->graph;
  return CUDA_SUCCESS;
}

extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* state,
                                              cuuint64_t* id, CUgraph* graph, const CUgraphNode**,
                                              size_t*) {
  return cuStreamGetCaptureInfo(stream, state, id, graph, nullptr, nullptr, nullptr);
}

CUresult cuGraphInstantiate(CUgraphExec* ready, CUgraph graph, unsigned long long) {
  ENTER;
  if (setting("EMULATOR_REFUSES_GRAPHS")) return CUDA_ERROR_NOT_SUPPORTED;
  const auto copy = std::make_shared<CUgraph_st>(*graph);
  TRY(order_nodes(*copy));
  trace("new graph");
  return *ready = new CUgraphExec_st{copy}, CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  ENTER;
  return flags ? CUDA_ERROR_INVALID_VALUE : (*graph = new CUgraph_st{current}, CUDA_SUCCESS);
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec ready) { return delete ready, CUDA_SUCCESS; }

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec ready, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* given) {
  ENTER_QUEUE;
  const auto& own = ready->graph->added;
  const auto found = std::find_if(own.begin(), own.end(), [=](auto& each) { return each.get() == node; });
  // The graph that the node was added to holds it too, unless that has been destroyed.
  if (found == own.end() || found->use_count() < 2) return CUDA_ERROR_INVALID_VALUE;
  if (setting("EMULATOR_REFUSES_GRAPHS")) return CUDA_ERROR_NOT_SUPPORTED;
  Work change;
  TRY(change_node(node, *given, change));
  trace("changed node");
  return ready->changes.push_back(change), CUDA_SUCCESS;
}

// A launch also comes after the one before it of the same graph, on whatever stream that was.
CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) {
  ENTER_QUEUE;
  stream = named(stream);
  if (stream->capture) return invalidate(stream);
  if (stream->context != ready->graph->context) return CUDA_ERROR_INVALID_HANDLE;
  trace("graph");
  TRY(submit(stream, [before = *ready] {
    if (before.last_stream) finish(before.last_stream, before.last_ticket);
    for (const Work& change : before.changes) change();
    for (const Work& node : before.graph->nodes)
      if (!before.graph->context->fault) node();
  }));
  ready->changes.clear();
  return ready->last_stream = stream, ready->last_ticket = stream->submitted, CUDA_SUCCESS;
}

// Only an object whose one reference moves into a graph is emulated.
CUresult cuUserObjectCreate(CUuserObject* handle, void* object, CUhostFn destroy, unsigned count,
                            unsigned flags) {
  if (count != 1 || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC) return CUDA_ERROR_INVALID_VALUE;
  return *handle = new CUuserObject_st{{object, destroy}}, CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject handle, unsigned count,
                                 unsigned flags) {
  ENTER;
  if (count != 1 || flags != CU_GRAPH_USER_OBJECT_MOVE) return CUDA_ERROR_NOT_SUPPORTED;
  graph->objects.push_back(handle->object);
  return delete handle, CUDA_SUCCESS;
}
