/* The four functions through which Python and C programs run a GPU module, in tvm-ffi's convention.
 *
 * docs/deployment.md gives their contracts. Stored modules hold this code, so their arguments can
 * change only with a new module format. Each leaves the thread's CUDA context as it found it.
 */
#include "plan.h"
#include "tables.h"
#include "transfer.h"
#include "driver.h"
#include "session.h"
#include "call.h"

#define EXPORTED(name) \
  int __tvm_ffi_fusetune_##name(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result)

static void set_number(TVMFFIAny* result, int32_t type, int64_t value) {
  *result = (TVMFFIAny){.type_index = type, .v_int64 = value};
}

/* (machine, gpu, defers_checks) -> session */
EXPORTED(open) {
  if (count != 3) return fail(FORM, "fusetune_open takes 3 arguments, not %d", count);
  TRY(find_driver());
  CUdevice device;
  CUcontext context;
  CUDA(cuDeviceGet, &device, args[1].v_int64);
  /* Never released, as CUDA's runtime does not release it either. */
  CUDA(cuDevicePrimaryCtxRetain, &context, device);
  Session* session = malloc(sizeof(Session));
  if (!session) return fail(GPU, "the host is out of memory");
  *session = (Session){args[1].v_int64, args[2].v_int64 != 0, context, PTHREAD_MUTEX_INITIALIZER};
  CUcontext callers = swap_context(context);
  CUstreamCaptureMode mode = swap_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED);
  int status = start(session, args[0]);
  if (status) stop(session);
  if (!status) set_number(result, kTVMFFIInt, (intptr_t)session);
  swap_capture_mode(mode);
  swap_context(callers);
  return status;
}

/* (session, variant, stream, inputs..., outputs...) -> whether the stream was being captured */
EXPORTED(run) {
  if (count < 3 || args[1].v_int64 < 0 || args[1].v_int64 >= VARIANTS)
    return fail(FORM, "fusetune_run takes a variant from 0 to %d", VARIANTS - 1);
  Session* session = args[0].v_ptr;
  const Variant* variant = &variants[args[1].v_int64];
  if (count != 3 + variant->inputs + variant->outputs)
    return fail(FORM, "fusetune_run takes %d inputs and %d outputs, not %d tensors",
                variant->inputs, variant->outputs, count - 3);
  DLTensor* tensors[count];
  for (int i = 3; i < count; i++) tensors[i - 3] = tensor_in(&args[i]);
  int64_t is_captured = 0;
  pthread_mutex_lock(&session->lock);
  CUcontext callers = swap_context(session->context);
  int status = run(session, variant, tensors, args[2].v_ptr, &is_captured);
  swap_context(callers);
  pthread_mutex_unlock(&session->lock);
  set_number(result, kTVMFFIBool, is_captured);
  return status;
}

/* (session) */
EXPORTED(wait) {
  if (count != 1) return fail(FORM, "fusetune_wait takes 1 argument, not %d", count);
  Session* session = args[0].v_ptr;
  pthread_mutex_lock(&session->lock);
  CUcontext callers = swap_context(session->context);
  int status = checked("cuEventSynchronize", driver.cuEventSynchronize(session->finished));
  if (!status) status = collect_earlier(session);
  swap_context(callers);
  pthread_mutex_unlock(&session->lock);
  return status;
}

/* (session) -> whether it was closed. It stays open while a graph of the caller's needs it. */
EXPORTED(close) {
  if (count != 1) return fail(FORM, "fusetune_close takes 1 argument, not %d", count);
  Session* session = args[0].v_ptr;
  int is_free = 1;
  for (Loan* loan = session->loans; loan; loan = loan->next) is_free &= is_returned(loan);
  set_number(result, kTVMFFIBool, is_free);
  if (!is_free) return 0;
  CUcontext callers = swap_context(session->context);
  CUstreamCaptureMode mode = swap_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED);
  stop(session);
  swap_capture_mode(mode);
  swap_context(callers);
  return 0;
}
