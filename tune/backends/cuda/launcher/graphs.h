/* The graphs of a session: one for each set of sizes, made at the start or once the sizes recur. */

/* A graph takes several times as long to make as its kernels take to launch, and among many sizes
 * some come twice by chance. A step's are few, and do recur. */
#define CALLS_FOR_A_GRAPH 3

/* Loops are written out in a graph. One of more calls would take too long to make. */
#define MOST_CALLS_IN_A_GRAPH 16384

static Memory memory_of(Session* session, CUdeviceptr arena, char* const* ports) {
  return (Memory){{kDLCUDA, session->gpu}, session->addresses, (char*)arena, (char*)session->state,
                  ports};
}

static int read_after_waiting(const Walker* walker, const Loop* loop, const char* flag, char* holds) {
  CUDA(cuMemcpyAsync, (CUdeviceptr)holds, (CUdeviceptr)flag, 1, destination->stream);
  CUDA(cuStreamSynchronize, destination->stream);
  return 0;
}

/* A capture cannot be waited for, so it gets both sides of each branch. */
static int read_in_capture(const Walker* walker, const Loop* loop, const char* flag, char* holds) {
  if (!loop->is_branch)
    return fail(FORM, "a call inside a capture cannot wait for the values that end a loop");
  *holds = 1;
  return 0;
}

static int launch_singly(Session* session, const Instance* at, const Memory* memory,
                         CUstream stream, FlagReader* read) {
  Destination *outer = destination, to = {session->kernels, stream};
  destination = &to;
  int status = walk(at, *memory, &(Walker){call_observed, read, session->observer});
  destination = outer;
  return status;
}

/* The driver frees a graph only once its launches have ended. */
static void free_graph(Graph* kept) {
  if (kept->ready) driver.cuGraphExecDestroy(kept->ready);
  if (kept->source) driver.cuGraphDestroy(kept->source);
  free(kept->nodes), free(kept->first_nodes), free(kept->ports);
  kept->ready = NULL, kept->source = NULL;
  kept->nodes = NULL, kept->first_nodes = NULL, kept->ports = NULL;
}

static void drop(Graph* kept) {
  free_graph(kept);
  *kept = (Graph){0};
}

static int has_moved(const Call* call, char* const* before, char* const* now) {
  for (const Buffer* each = call->arguments; each < call->arguments + call->count; each++)
    if (each->port == IN_WINDOW || (each->port >= 0 && before[each->port] != now[each->port])) return 1;
  return 0;
}

static int send_node(Walker* walker, const Instance* at, const Memory* memory, const Call* call) {
  Graph* kept = walker->context;
  int* first_node = &kept->first_nodes[walker->made++];
  if (kept->ready && !has_moved(call, kept->ports, memory->ports)) return 0;
  if (kept->ready) destination->next = *first_node;
  *first_node = destination->next;
  return call_kernel(at, memory, call, NULL);
}

static int count_call(Walker* walker, const Instance* at, const Memory* memory, const Call* call) {
  return ++walker->made > MOST_CALLS_IN_A_GRAPH && at->variant->loops;
}

static int give_up(const Walker* walker, const Loop* loop, const char* flag, char* holds) { return 1; }

/* Gives 0 if they are too many for a graph, or if the values have a say. */
static int count_calls(const Instance* at, const Memory* memory) {
  Walker counter = {count_call, give_up};
  return walk(at, *memory, &counter) ? 0 : counter.made;
}

/* Has the host functions make the nodes, or once those are ready, renew the ones whose tensors have
 * moved. It is no error that the driver refuses either: there is then no graph. */
static int send_nodes(Session* session, const Instance* at, const Memory* memory, Graph* kept) {
  const Variant* variant = at->variant;
  Destination *outer = destination, to = {session->kernels, NULL, kept->source, kept->ready, kept->nodes};
  destination = &to;
  int status = walk(at, *memory, &(Walker){send_node, give_up, kept});
  destination = outer;
  kept->nodes = to.nodes;
  memcpy(kept->ports, memory->ports, (variant->inputs + variant->outputs) * sizeof(char*));
  if (status) free_graph(kept);
  if (!to.is_refused) return status;
  void* error = NULL;
  TVMFFIErrorMoveFromRaised(&error);
  TVMFFIObjectDecRef(error);
  return 0;
}

static int make_graph(Session* session, const Instance* at, const Memory* memory, Graph* kept) {
  const int count = count_calls(at, memory);
  if (!count) return 0;
  kept->first_nodes = calloc(count, sizeof(int));
  kept->ports = calloc(PORTS + 1, sizeof(char*));
  if (kept->first_nodes && kept->ports && !driver.cuGraphCreate(&kept->source, 0)) {
    TRY(send_nodes(session, at, memory, kept));
    if (kept->source && !driver.cuGraphInstantiate(&kept->ready, kept->source, 0)) return 0;
  }
  kept->ready = NULL;
  free_graph(kept);
  return 0;
}

/* Returns the entry for these sizes. A new one takes the place of the least recently used. */
static Graph* entry(Session* session, const Instance* at) {
  const size_t bytes = at->variant->ranges * sizeof(int64_t);
  Graph *found = NULL, *oldest = session->graphs;
  for (Graph* each = session->graphs; each < session->graphs + MOST_GRAPHS && !found; each++) {
    if (each->variant == at->variant && !memcmp(each->sizes, at->sizes, bytes)) found = each;
    if (each->last_use < oldest->last_use) oldest = each;
  }
  if (!found) {
    drop(found = oldest);
    found->variant = at->variant;
    memcpy(found->sizes, at->sizes, bytes);
  }
  found->last_use = ++session->uses;
  return found;
}

/* Gives NULL if the kernels are to be launched singly. */
static int find_graph(Session* session, const Instance* at, const Memory* memory,
                      CUgraphExec* graph) {
  *graph = NULL;
  if (session->observer || !at->variant->calls) return 0;
  Graph* kept = entry(session, at);
  const int needed = at->variant->ranges && !at->variant->is_step ? CALLS_FOR_A_GRAPH : 1;
  const size_t bytes = (at->variant->inputs + at->variant->outputs) * sizeof(char*);
  if (kept->calls < needed && ++kept->calls == needed) TRY(make_graph(session, at, memory, kept));
  if (kept->ready && memcmp(kept->ports, memory->ports, bytes))
    TRY(send_nodes(session, at, memory, kept));
  *graph = kept->ready;
  return 0;
}

static int replace_arena(Session* session, size_t bytes) {
  CUDA(cuEventSynchronize, session->finished);
  for (int i = 0; i < MOST_GRAPHS; i++) drop(&session->graphs[i]);
  if (session->arena) driver.cuMemFree(session->arena);
  session->arena = session->arena_bytes = 0;
  CUDA(cuMemAlloc, &session->arena, bytes);
  session->arena_bytes = bytes;
  return 0;
}

/* The graphs hold the arena's addresses, and go with it. So it grows by a quarter or more. */
static int make_room(Session* session, size_t bytes) {
  if (bytes <= session->arena_bytes) return 0;
  return replace_arena(session, larger(bytes, session->arena_bytes / 4 * 5));
}

/* Gives each input and output its room in the arena. */
static void place_in_arena(const Instance* at, CUdeviceptr arena, char** places) {
  for (int i = 0; i < at->variant->inputs + at->variant->outputs; i++)
    places[i] = (char*)arena + value(at, ports[at->variant->first_port + i].buffer.offset);
}

static int make_fixed_graphs(Session* session) {
  size_t bytes = 0;
  for (int i = 0; i < VARIANTS && !variants[i].ranges; i++)
    bytes = larger(bytes, variants[i].arena_bytes.fixed);
  TRY(make_room(session, bytes));
  CUgraphExec graph;
  char* places[PORTS + 1];
  const Memory memory = memory_of(session, session->arena, places);
  for (int i = 0; i < VARIANTS && !variants[i].ranges; i++) {
    const Instance at = {&variants[i]};
    place_in_arena(&at, session->arena, places);
    TRY(find_graph(session, &at, &memory, &graph));
  }
  return 0;
}
