/* The functions through which Python and C programs run a CPU module.
 *
 * docs/deployment.md gives their contracts, which are those of a GPU's launcher. Stored modules
 * hold this code, so their arguments can change only with a new module format.
 */
#define _DEFAULT_SOURCE
#include <stddef.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "plan.h"
#include "tables.h"
#include "walk.h"
#if WEIGHTS
#include "weights.c"
#endif

/* It serves one thread at a time. Its arena grows to what the largest call so far has needed. */
typedef struct {
  char *arena, *state;
  size_t arena_bytes;
  void* observer;
  Instance last; /* The call since the mark. It has no variant until its kernels have run. */
  void* weights[WEIGHTS + 1];
} Session;

_Static_assert(offsetof(Session, state) == sizeof(void*), "Python finds every module's state there");

static void free_arena(Session* session) {
  if (session->arena_bytes) munmap(session->arena, session->arena_bytes);
  session->arena_bytes = 0;
}

/* malloc might keep the smaller arenas that this one replaces. */
static int make_room(Session* session, size_t bytes) {
  if (bytes <= session->arena_bytes) return 0;
  free_arena(session);
  session->arena = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (session->arena == MAP_FAILED)
    return fail("MemoryError", "these sizes need %zu bytes, which the system refuses", bytes);
  session->arena_bytes = bytes;
  return 0;
}

static int64_t index_at(const void* data, DLDataType dtype, int64_t i) {
  if (dtype.bits == 64) return ((const int64_t*)data)[i];
  if (dtype.bits == 32) return ((const int32_t*)data)[i];
  if (dtype.bits == 16) return ((const int16_t*)data)[i];
  return dtype.code == kDLInt ? ((const int8_t*)data)[i] : ((const uint8_t*)data)[i];
}

static int check_indices(const Instance* at, const Memory* memory, const Port* port) {
  if (!port->subject) return 0;
  const Buffer* buffer = &port->buffer;
  const void* data = address(at, memory, buffer);
  const int64_t low = value(at, port->low), high = value(at, port->high);
  for (int64_t i = value(at, buffer->bytes) * 8 / buffer->dtype.bits; i--;) {
    const int64_t index = index_at(data, buffer->dtype, i);
    if (index < low || index >= high) return bad_index(port, "this call", index, low, high);
  }
  return 0;
}

static int call_unless_idle(Walker* walker, const Instance* at, const Memory* memory, const Call* call) {
  const Buffer* own = call->arguments;
  if (call->is_copy && address(at, memory, own) == address(at, memory, own + 1)) return 0;
  return call_observed(walker, at, memory, call);
}

static int read_in_place(const Walker* walker, const Loop* loop, const char* flag, char* holds) {
  *holds = *flag;
  return 0;
}

/* Kernels use the caller's tensors in place, unless they are not aligned. */
static int run(Session* session, const Instance* at, DLTensor** given) {
  const Variant* variant = at->variant;
  const Port* own = &ports[variant->first_port];
  const int count = variant->inputs + variant->outputs;
  TRY(require_state(session->state));
  TRY(make_room(session, value(at, variant->arena_bytes)));
  char *outside[count], *places[count];
  const Memory memory = {{kDLCPU, 0}, session->weights, session->arena, session->state, places};
  for (int i = 0; i < count; i++) {
    if (given[i]->device.device_type != kDLCPU) return fail(FORM, "%s is not on the CPU", own[i].name);
    outside[i] = (char*)given[i]->data + given[i]->byte_offset;
    const int is_aligned = outside[i] && (uintptr_t)outside[i] % ALIGNMENT == 0;
    places[i] = is_aligned ? outside[i] : session->arena + value(at, own[i].buffer.offset);
  }
  for (int i = 0; i < variant->inputs; i++) {
    if (places[i] != outside[i]) memcpy(places[i], outside[i], value(at, own[i].buffer.bytes));
    TRY(check_indices(at, &memory, &own[i]));
  }
  TRY(walk(at, memory, &(Walker){call_unless_idle, read_in_place, session->observer}));
  if (variant->journals) session->last = *at;
  for (int i = 0; i < variant->checks; i++) TRY(check_indices(at, &memory, &own[count + i]));
  for (int i = variant->inputs; i < count; i++)
    if (places[i] != outside[i]) memcpy(outside[i], places[i], value(at, own[i].buffer.bytes));
  return 0;
}

/* (...) -> session. It needs none of the arguments that a GPU's takes. */
EXPORTED(open) {
  Session* session = calloc(1, sizeof(Session));
  if (!session) return fail("MemoryError", "there is no memory for a session");
#if WEIGHTS
  for (int i = 0; i < WEIGHTS; i++) session->weights[i] = tensors[i].data;
#endif
  set_number(result, kTVMFFIInt, (intptr_t)session);
  return 0;
}

/* (session, variant, stream, inputs..., outputs...) -> false. The stream is not used. */
EXPORTED(run) {
  Instance at;
  DLTensor* given[count + 1];
  TRY(read_call(args, count, &at, given));
  set_number(result, kTVMFFIBool, 0);
  return run(args[0].v_ptr, &at, given);
}

/* Touching so few pages again would take longer than they are worth. */
enum { KEPT_STATE_BYTES = 1 << 20 };

/* (session). Only the pages of the state that are written from now on are resident. */
EXPORTED(reset) {
  if (count != 1) return fail(FORM, "fusetune_reset takes 1 argument, not %d", count);
  Session* session = args[0].v_ptr;
  if (STATE_BYTES && !session->state) {
    void* pages = mmap(NULL, STATE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return fail("MemoryError", "the system refuses the memory for the state");
    session->state = pages;
  } else if (STATE_BYTES > KEPT_STATE_BYTES) {
    madvise(session->state, STATE_BYTES, MADV_DONTNEED);
    free_arena(session);
    session->last.variant = NULL;
  }
  for (const Reset* each = resets; each < resets + RESETS; each++) {
    if (each->weight == NONE) memset(session->state + each->offset, 0, each->bytes);
    else memcpy(session->state + each->offset, session->weights[each->weight], each->bytes);
  }
  return 0;
}

/* (session). Only a later call can be undone. */
EXPORTED(mark) {
  if (count != 1) return fail(FORM, "fusetune_mark takes 1 argument, not %d", count);
  ((Session*)args[0].v_ptr)->last.variant = NULL;
  return 0;
}

static int copy_in_place(void* context, void* target, const void* source, size_t bytes) {
  memcpy(target, source, bytes);
  return 0;
}

/* (session). Undoes the writes that have journals. Python sets the rest of the state aside. */
EXPORTED(undo) {
  if (count != 1) return fail(FORM, "fusetune_undo takes 1 argument, not %d", count);
  const Session* session = args[0].v_ptr;
  const Memory memory = {.arena = session->arena, .state = session->state};
  return revert(&session->last, &memory, copy_in_place, NULL);
}

/* (session). A call has ended when it returns. */
EXPORTED(wait) { return 0; }

/* (session, function) */
EXPORTED(observe) {
  return keep_observer(args, count, count ? &((Session*)args[0].v_ptr)->observer : NULL);
}

/* (session) -> true */
EXPORTED(close) {
  if (count != 1) return fail(FORM, "fusetune_close takes 1 argument, not %d", count);
  Session* session = args[0].v_ptr;
  free_arena(session);
  if (session->state) munmap(session->state, STATE_BYTES);
  TVMFFIObjectDecRef(session->observer);
  free(session);
  set_number(result, kTVMFFIBool, 1);
  return 0;
}
