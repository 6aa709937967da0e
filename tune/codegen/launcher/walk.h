/* Reads a call's arguments, checks them against the tables, and calls the kernels. */
#include <string.h>

#include "errors.h"

#define EXPORTED(name) \
  int __tvm_ffi_fusetune_##name(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result)

static int bad_index(const Port* port, const char* call, long long index, long long low,
                     long long high) {
  return fail(INDEX, "in %s, %s include %lld, but must lie from %lld to %lld", call, port->subject,
              index, low, high - 1);
}

static void set_number(TVMFFIAny* result, int32_t type, int64_t value) {
  *result = (TVMFFIAny){.type_index = type, .v_int64 = value};
}

static DLTensor* tensor_in(const TVMFFIAny* value) {
  if (value->type_index == kTVMFFITensor) return (DLTensor*)(value->v_obj + 1);
  return value->type_index == kTVMFFIDLTensorPtr ? value->v_ptr : NULL;
}

/* A variant at one size of each of its ranges. */
typedef struct {
  const Variant* variant;
  int64_t sizes[MOST_RANGES], formulas[FORMULAS];
} Instance;

static int64_t value(const Instance* at, Number number) {
  return number.fixed + at->formulas[number.formula];
}

static int is_inside(const Range* range, DLTensor** tensors) {
  const int64_t size = tensors[range->input]->shape[range->axis];
  return size >= range->low && size <= range->high && (size - range->low) % range->step == 0;
}

static int check_size(const Variant* variant, const Range* range, DLTensor** tensors) {
  const Port* port = &ports[variant->first_port + range->input];
  const DLTensor* tensor = tensors[range->input];
  if (!tensor || tensor->ndim != port->buffer.rank)
    return fail(FORM, "%s is not a tensor with %d axes", port->name, port->buffer.rank);
  if (is_inside(range, tensors)) return 0;
  return fail(FORM, "axis %d of %s has the length %lld, and the module was built for %s", range->axis,
              port->name, (long long)tensor->shape[range->axis], range->description);
}

static int holds(const Variant* variant, DLTensor** tensors) {
  const Range* region = &ranges[variant->first_range + variant->ranges + variant->whole];
  for (int i = 0; i < variant->whole; i++)
    if (!is_inside(&region[i], tensors)) return 0;
  return 1;
}

/* A caller may name any region of a whole. Together they cover it. */
static int find_region(Instance* at, DLTensor** tensors) {
  const Variant* named = at->variant;
  for (int i = 0; i < named->whole; i++)
    TRY(check_size(named, &ranges[named->first_range + named->ranges + i], tensors));
  for (int i = 0; i < VARIANTS && !holds(at->variant, tensors); i++)
    at->variant = &variants[at->variant->next_region];
  return 0;
}

static int find_sizes(Instance* at, DLTensor** tensors) {
  TRY(find_region(at, tensors));
  for (int i = 0; i < at->variant->ranges; i++) {
    const Range* range = &ranges[at->variant->first_range + i];
    TRY(check_size(at->variant, range, tensors));
    at->sizes[i] = tensors[range->input]->shape[range->axis];
  }
  at->variant->evaluate(at->sizes, at->formulas);
  return 0;
}

static int check_form(const Instance* at, const Port* port, const DLTensor* tensor) {
  const Buffer* buffer = &port->buffer;
  if (!tensor) return fail(FORM, "%s is not a tensor", port->name);
  /* Kernels know bfloat16 only as its bits, and a caller may label those either way. */
  DLDataType dtype = tensor->dtype;
  if (dtype.code == kDLBfloat) dtype.code = kDLUInt;
  int fits = !memcmp(&dtype, &buffer->dtype, sizeof(DLDataType)) && tensor->ndim == buffer->rank;
  for (int axis = 0; axis < buffer->rank && fits; axis++)
    fits = tensor->shape[axis] == value(at, buffer->shape[axis]);
  if (!fits)
    return fail(FORM, "%s has another shape or dtype than the module was built for", port->name);
  int64_t stride = 1;
  for (int axis = buffer->rank - 1; axis >= 0 && tensor->strides && value(at, buffer->bytes); axis--) {
    if (tensor->shape[axis] > 1 && tensor->strides[axis] != stride)
      return fail(FORM, "%s is not contiguous; pass a copy", port->name);
    stride *= tensor->shape[axis];
  }
  return 0;
}

/* Reads the arguments of fusetune_run: (session, variant, stream, inputs..., outputs...). */
static int read_call(const TVMFFIAny* args, int count, Instance* at, DLTensor** tensors) {
  if (count < 3 || args[1].v_int64 < 0 || args[1].v_int64 >= VARIANTS)
    return fail(FORM, "fusetune_run takes a variant from 0 to %d", VARIANTS - 1);
  const Variant* variant = at->variant = &variants[args[1].v_int64];
  if (count != 3 + variant->inputs + variant->outputs)
    return fail(FORM, "fusetune_run takes %d inputs and %d outputs, not %d tensors",
                variant->inputs, variant->outputs, count - 3);
  for (int i = 3; i < count; i++) tensors[i - 3] = tensor_in(&args[i]);
  TRY(find_sizes(at, tensors));
  for (int i = 0; i < count - 3; i++)
    TRY(check_form(at, &ports[at->variant->first_port + i], tensors[i]));
  return 0;
}

/* Where a call's buffers are. With `ports`, the inputs and outputs are there, not in the arena. */
typedef struct {
  DLDevice device;
  void* const* weights;
  char *arena, *state;
  char* const* ports;
  char** windows;
} Memory;

static int require_state(const void* state) {
  return STATE_BYTES && !state ? fail(FORM, "this module has state; call fusetune_reset first") : 0;
}

static void* address(const Instance* at, const Memory* memory, const Buffer* buffer) {
  if (buffer->weight != NONE) return memory->weights[buffer->weight];
  if (buffer->port == IN_STATE) return memory->state + value(at, buffer->offset);
  if (buffer->port == IN_WINDOW) return memory->windows[buffer->offset.fixed];
  if (buffer->port != NONE && memory->ports) return memory->ports[buffer->port];
  return memory->arena + value(at, buffer->offset);
}

/* An `observer` is a function that gets each kernel's name and arguments before it, and again after. */
static int call_kernel(const Instance* at, const Memory* memory, const Call* call, void* observer) {
  const int count = call->count + call->sizes;
  DLTensor tensors[call->count];
  int64_t shapes[call->count][MOST_AXES];
  TVMFFIAny named[1 + count], *arguments = named + 1, result = {0};
  named[0] = (TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = call->name};
  for (int i = 0; i < call->count; i++) {
    const Buffer* buffer = &call->arguments[i];
    for (int axis = 0; axis < buffer->rank; axis++) shapes[i][axis] = value(at, buffer->shape[axis]);
    tensors[i] = (DLTensor){address(at, memory, buffer), memory->device, buffer->rank,
                            buffer->dtype, shapes[i]};
    arguments[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[i]};
  }
  for (int i = call->count; i < count; i++)
    set_number(&arguments[i], kTVMFFIInt, at->sizes[i - call->count]);
  if (observer) TRY(TVMFFIFunctionCall(observer, named, 1 + count, &result));
  TRY(call->function(NULL, arguments, count, &result));
  return observer ? TVMFFIFunctionCall(observer, named, 1 + count, &result) : 0;
}

static int is_made(const Instance* at, const Call* call) {
  const int64_t measure = value(at, call->measure);
  return measure >= call->low && measure < call->high;
}

#include "journal.h"
#include "loops.h"

/* Reads the arguments of fusetune_observe: (session, function). */
static int keep_observer(const TVMFFIAny* args, int count, void** observer) {
  if (count != 2 || args[1].type_index != kTVMFFIFunction)
    return fail(FORM, "fusetune_observe takes a session and a function");
  TVMFFIObjectIncRef(args[1].v_obj);
  TVMFFIObjectDecRef(*observer);
  *observer = args[1].v_obj;
  return 0;
}
