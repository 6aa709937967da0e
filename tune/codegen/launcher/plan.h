/* The types of the tables that tables.py writes for one module. */
#include <tvm/ffi/c_api.h>

#define NONE (-1)
#define IN_STATE (-2)
#define IN_WINDOW (-3)

/* `fixed`, plus the value of a formula of the call's sizes. Formula 0 is always 0. */
typedef struct {
  int64_t fixed;
  int formula;
} Number;

/* A weight, by its number, or else a part of the arena: the one block that holds all activations.
 * An input or output also has the number of its `port` within the variant. With IN_STATE there,
 * the offset is into the session's state. With IN_WINDOW, it is the number of a window. */
typedef struct {
  int weight, port;
  Number offset, bytes;
  DLDataType dtype;
  int rank;
  const Number* shape;
} Buffer;

/* It is made only if `measure` lies in [low, high). So many `sizes` follow its arguments. An
 * observer knows it by its `name`. One that `is_copy` may be left out if both arguments are one. */
typedef struct {
  TVMFFISafeCallType function;
  const char* name;
  int count, sizes;
  const Buffer* arguments;
  Number measure;
  int64_t low, high;
  int is_copy;
} Call;

/* A part of a `whole` buffer, which begins `start` bytes into it. After each trip it goes on by
 * `step` bytes, and changes places with its `twin`, if it has one. */
typedef struct {
  int number, twin;
  Buffer whole;
  Number start, step;
} Window;

/* A variant's calls from `first` to before `end` are made `trips` times, while the truth value in
 * the window `flag` holds. The next `inner` loops lie inside it. */
typedef struct {
  int first, end, inner, flag, is_branch, count;
  const Window* windows;
  Number trips;
} Loop;

/* Where data enters or leaves the arena. With a `subject`, its values must lie in [low, high).
 * `valid` does at all sizes. */
typedef struct {
  const char* name;
  Buffer buffer;
  const char* subject;
  Number low, high;
  int64_t valid;
} Port;

/* A call's size is the length of this axis of this input. */
typedef struct {
  const char* description;
  int input, axis;
  int64_t low, high, step;
} Range;

/* Its ports are its inputs, its outputs, and the extremes of each run of indices it computes.
 * If it is one region of several, its `ranges` are followed by so many `whole` ones, and then by
 * its own part of each of those. One that `is_step` finds other sessions' state by its inputs. */
typedef struct {
  int first_port, inputs, outputs, checks;
  int first_call, calls, first_loop, loops, first_journal, journals;
  int first_range, ranges, whole, next_region, is_step;
  Number arena_bytes;
  void (*evaluate)(const int64_t* sizes, int64_t* formulas);
} Variant;

/* The `places` that a call writes in the state at `offset`, or -1, and the `values` from there. */
typedef struct {
  int64_t offset;
  Buffer places, values;
} Journal;

/* A part of the state that a call sets aside, if it may have to be undone. */
typedef struct {
  int64_t offset, bytes;
} Mark;

/* A part of the state starts from this weight, or from zeros. */
typedef struct {
  int64_t offset, bytes;
  int weight;
} Reset;

static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
