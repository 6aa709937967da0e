/* Copies of a session's state: into another session, and aside, so that a call can be undone. */

enum { UNMARKED, MARK_WANTED, MARKED };

/* The mark's copy lies after the state. */
static int take_mark(Session* session, CUstream stream) {
  if (session->mark != MARK_WANTED) return 0;
  CUdeviceptr copy = session->state + STATE_BYTES;
  for (const Mark* each = marks; each < marks + MARKS; copy += each++->bytes)
    CUDA(cuMemcpyAsync, copy, session->state + each->offset, each->bytes, stream);
  session->mark = MARKED;
  return 0;
}

/* It comes after the session's calls so far, and has ended when it returns. */
static int copy_after_calls(Session* session, CUdeviceptr target, CUdeviceptr source, size_t bytes) {
  CUDA(cuStreamWaitEvent, session->own_stream, session->finished, 0);
  CUDA(cuMemcpyAsync, target, source, bytes, session->own_stream);
  CUDA(cuStreamSynchronize, session->own_stream);
  return 0;
}

static int copy_state(Session* session, CUdeviceptr target, CUdeviceptr source, size_t bytes) {
  pthread_mutex_lock(&session->lock);
  Standing callers = enter(session->context);
  int status = copy_after_calls(session, target, source, bytes);
  swap_standing(callers);
  pthread_mutex_unlock(&session->lock);
  return status;
}

static int copy_anywhere(void* session, void* target, const void* source, size_t bytes) {
  return copy_state(session, (CUdeviceptr)target, (CUdeviceptr)source, bytes);
}

/* (session). Its next call first sets the state aside. */
EXPORTED(mark) {
  if (count != 1) return fail(FORM, "fusetune_mark takes 1 argument, not %d", count);
  Session* session = args[0].v_ptr;
  session->mark = MARK_WANTED;
  session->last.variant = NULL;
  return 0;
}

/* (session). Goes back to the state that it had at the mark. */
EXPORTED(undo) {
  if (count != 1) return fail(FORM, "fusetune_undo takes 1 argument, not %d", count);
  Session* session = args[0].v_ptr;
  if (session->mark != MARKED) return 0;
  const Memory memory = memory_of(session, session->arena, NULL);
  TRY(revert(&session->last, &memory, copy_anywhere, session));
  CUdeviceptr copy = session->state + STATE_BYTES;
  for (const Mark* each = marks; each < marks + MARKS; copy += each++->bytes)
    TRY(copy_state(session, session->state + each->offset, copy, each->bytes));
  return 0;
}

/* (session, new session). Both have been reset. */
EXPORTED(copy) {
  if (count != 2) return fail(FORM, "fusetune_copy takes 2 arguments, not %d", count);
  Session *session = args[0].v_ptr, *other = args[1].v_ptr;
  TRY(require_state((void*)session->state) || require_state((void*)other->state));
  return copy_state(session, other->state, session->state, STATE_BYTES);
}

/* (session) -> the address of its state, which a reset has given it */
EXPORTED(state) {
  if (count != 1) return fail(FORM, "fusetune_state takes 1 argument, not %d", count);
  set_number(result, kTVMFFIInt, ((Session*)args[0].v_ptr)->state);
  return 0;
}

/* (session, offset, number). Writes an int64 into its state, as a decoder's position is. */
EXPORTED(set) {
  if (count != 3) return fail(FORM, "fusetune_set takes 3 arguments, not %d", count);
  Session* session = args[0].v_ptr;
  const int64_t offset = args[1].v_int64, number = args[2].v_int64;
  TRY(require_state((void*)session->state));
  if (offset < 0 || offset > (int64_t)STATE_BYTES - 8) return fail(FORM, "the state has no such place");
  return copy_state(session, session->state + offset, (CUdeviceptr)&number, sizeof number);
}
