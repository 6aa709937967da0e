/* One call: a launch of the graph, whose kernels use the caller's tensors where those lie.
 *
 * A tensor that they cannot use goes through the arena, by one launch before the graph for all such
 * inputs, and one after it for the outputs.
 */

/* TVM's code counts on it. */
#define KERNEL_ALIGNMENT 64

/* Enough blocks to fill any GPU. Each thread moves 16 bytes at a time. */
#define MOST_TRANSFER_BLOCKS 2048
#define BLOCK_BYTES (16 * TRANSFER_THREADS)

/* The tensors of one call, and where on the GPU it runs. */
typedef struct {
  const Instance* at;
  DLTensor** tensors;
  CUstream stream;
  long long* reports;
  char** places; /* Where the kernels find each input and output. */
  Memory memory;
} Request;

static int is_on_host(const DLTensor* tensor) { return tensor->device.device_type != kDLCUDA; }

static char* start_of(const DLTensor* tensor) { return (char*)tensor->data + tensor->byte_offset; }

/* A C program may give one tensor as an input and as an output. */
static int overlaps_another(const Request* request, int own) {
  const Variant* variant = request->at->variant;
  const Port* first = &ports[variant->first_port];
  const char* start = start_of(request->tensors[own]);
  const char* end = start + value(request->at, first[own].buffer.bytes);
  for (int i = 0; i < variant->inputs + variant->outputs; i++) {
    const char* other = start_of(request->tensors[i]);
    if (i != own && other < end && start < other + value(request->at, first[i].buffer.bytes)) return 1;
  }
  return 0;
}

/* Indices are still copied, since that is how a bad one is replaced. */
static void place(Session* session, Request* request, CUdeviceptr arena) {
  const Variant* variant = request->at->variant;
  request->memory = memory_of(session, arena, request->places);
  place_in_arena(request->at, arena, request->places);
  for (int i = 0; i < variant->inputs + variant->outputs && !session->margin; i++) {
    const Port* port = &ports[variant->first_port + i];
    const DLTensor* tensor = request->tensors[i];
    if (is_on_host(tensor) || port->subject || !value(request->at, port->buffer.bytes)) continue;
    if ((uintptr_t)start_of(tensor) % KERNEL_ALIGNMENT) continue;
    if (i < variant->inputs || !overlaps_another(request, i)) request->places[i] = start_of(tensor);
  }
}

static int launch_transfers(Session* session, Transfers* jobs, int count, CUstream stream) {
  long long blocks = 1;
  for (int i = 0; i < count; i++)
    if (jobs->each[i].bytes > blocks * BLOCK_BYTES) blocks = jobs->each[i].bytes / BLOCK_BYTES + 1;
  CUlaunchConfig config = {blocks < MOST_TRANSFER_BLOCKS ? blocks : MOST_TRANSFER_BLOCKS,
                           count, 1, TRANSFER_THREADS, 1, 1, .hStream = stream};
  CUDA(cuLaunchKernelEx, &config, session->transfer, (void*[]){jobs}, NULL);
  return 0;
}

/* Moves the data of the variant's ports from `first` to before `end`, and checks their indices. */
static int transfer(Session* session, const Request* request, int first, int end) {
  const Instance* at = request->at;
  const Variant* variant = at->variant;
  Transfers jobs;
  int count = 0;
  for (int i = first; i < end; i++) {
    const int number = variant->first_port + i;
    const Port* port = &ports[number];
    const DLTensor* tensor = i < variant->inputs + variant->outputs ? request->tensors[i] : NULL;
    const size_t bytes = value(at, port->buffer.bytes);
    char* inside = address(at, &request->memory, &port->buffer);
    char* outside = tensor ? start_of(tensor) : inside;
    char* source = i < variant->inputs ? outside : inside;
    char* target = i < variant->inputs ? inside : outside;
    if (bytes && tensor && is_on_host(tensor)) {
      const int margin = i < variant->inputs ? session->margin : 0;
      CUDA(cuMemcpyAsync, (CUdeviceptr)(target - margin), (CUdeviceptr)(source - margin),
           bytes + 2 * margin, request->stream);
      source = target = inside;
    }
    if (!bytes || (source == target && !port->subject)) continue;
    const DLDataType dtype = port->buffer.dtype;
    const int index_bytes = !port->subject ? 0 : dtype.bits / (dtype.code == kDLUInt ? -8 : 8);
    const int64_t low = session->lows[number] = value(at, port->low);
    const int64_t high = session->highs[number] = value(at, port->high);
    jobs.each[count++] =
        (Transfer){source, target, bytes, index_bytes, low, high, request->reports + number};
    if (count == MOST_TRANSFERS) {
      TRY(launch_transfers(session, &jobs, count, request->stream));
      count = 0;
    }
  }
  return count ? launch_transfers(session, &jobs, count, request->stream) : 0;
}

static int transfer_results(Session* session, const Request* request) {
  const Variant* variant = request->at->variant;
  const int end = variant->inputs + variant->outputs + variant->checks;
  return transfer(session, request, variant->inputs, end);
}

/* Clears the reports, and fails with the first. An input's comes before those that it caused. */
static int collect(const Session* session, long long* reports, const char* call) {
  int status = 0;
  for (int i = 0; i < PORTS; i++) {
    const Port* port = &ports[i];
    if (!port->subject || __atomic_load_n(&reports[i], __ATOMIC_RELAXED) == port->valid) continue;
    const long long index = __atomic_exchange_n(&reports[i], port->valid, __ATOMIC_RELAXED);
    if (!status) status = bad_index(port, call, index, session->lows[i], session->highs[i]);
  }
  return status;
}

static int collect_earlier(Session* session) {
  return collect(session, session->reports->earlier, "an earlier call, whose outputs are wrong");
}

/* A graph cannot be launched into a capture, and nothing can be waited for there. */
static int join_capture(Session* session, Request* request, cuuint64_t capture, CUgraph graph) {
  const Variant* variant = request->at->variant;
  const size_t bytes = value(request->at, variant->arena_bytes);
  request->reports = session->reports_on_gpu->earlier;
  CUdeviceptr arena;
  TRY(lend_arena(session, bytes, request->stream, capture, graph, &arena));
  place(session, request, arena);
  TRY(transfer(session, request, 0, variant->inputs));
  TRY(launch_singly(session, request->at, &request->memory, request->stream, read_in_capture));
  return transfer_results(session, request);
}

/* With `marks_check`, the event `checked` is recorded once the inputs are in. */
static int enqueue(Session* session, const Request* request, int marks_check) {
  CUgraphExec graph;
  TRY(find_graph(session, request->at, &request->memory, &graph));
  TRY(take_mark(session, request->stream));
  TRY(transfer(session, request, 0, request->at->variant->inputs));
  if (marks_check) CUDA(cuEventRecord, session->checked, request->stream);
  if (graph) {
    CUDA(cuGraphLaunch, graph, request->stream);
  } else {
    TRY(launch_singly(session, request->at, &request->memory, request->stream, read_after_waiting));
  }
  if (request->at->variant->journals) session->last = *request->at;
  return transfer_results(session, request);
}

/* Sets `is_captured` if the call has only become a part of the caller's graph. */
static int run(Session* session, const Instance* at, DLTensor** tensors, CUstream stream,
               int64_t* is_captured) {
  const Variant* variant = at->variant;
  int uses_host = 0, has_index_inputs = 0;
  for (int i = 0; i < variant->inputs + variant->outputs; i++) {
    const Port* port = &ports[variant->first_port + i];
    if (!is_on_host(tensors[i]) && tensors[i]->device.device_id != session->gpu)
      return fail(FORM, "%s is on GPU %d, and the module on GPU %d", port->name,
                  tensors[i]->device.device_id, session->gpu);
    uses_host |= is_on_host(tensors[i]);
    has_index_inputs |= port->subject != NULL;
  }
  TRY(require_state((void*)session->state));
  TRY(collect_earlier(session));
  char* places[variant->inputs + variant->outputs + 1];
  Request request = {at, tensors, stream, .places = places};

  CUstreamCaptureStatus capturing;
  cuuint64_t capture;
  CUgraph graph;
  CUDA(capture_info, stream, &capturing, &capture, &graph, NULL, NULL);
  if ((*is_captured = capturing != CU_STREAM_CAPTURE_STATUS_NONE)) {
    if (capturing != CU_STREAM_CAPTURE_STATUS_ACTIVE)
      return fail(GPU, "the stream's capture has already failed");
    if (uses_host)
      return fail(FORM, "a call inside a capture needs its tensors on the GPU, and cannot wait for "
                        "the length of an output");
    return join_capture(session, &request, capture, graph);
  }

  TRY(make_room(session, value(at, variant->arena_bytes)));
  place(session, &request, session->arena);
  /* Where only inputs need checking, the host waits for that alone, while the graph runs on. */
  const int checks_now = !session->defers_checks;
  CUevent awaited = uses_host || (checks_now && variant->checks) ? session->finished
                    : checks_now && has_index_inputs             ? session->checked
                                                                 : NULL;
  request.reports = awaited ? session->reports_on_gpu->own : session->reports_on_gpu->earlier;
  CUDA(cuStreamWaitEvent, stream, session->finished, 0);
  int status = enqueue(session, &request, awaited == session->checked);
  /* Even a call that failed may have queued work on the arena. */
  CUresult recorded = driver.cuEventRecord(session->finished, stream);
  TRY(status || checked("cuEventRecord", recorded));
  if (!awaited) return 0;
  CUDA(cuEventSynchronize, awaited);
  return collect(session, session->reports->own, "this call");
}
