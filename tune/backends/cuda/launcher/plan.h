/* The types of the tables that tables.py writes for one module. */
#include <tvm/ffi/c_api.h>

#define IN_ARENA (-1)

/* A weight, by its number, or else a part of the arena: the one block that holds all activations. */
typedef struct {
  int weight;
  size_t offset, bytes;
  DLDataType dtype;
  int rank;
  int64_t* shape;
} Buffer;

typedef struct {
  TVMFFISafeCallType function;
  int count;
  const Buffer* arguments;
} Call;

/* Where data enters or leaves the arena. With a `subject`, its values must lie in [low, high). */
typedef struct {
  const char* name;
  Buffer buffer;
  const char* subject;
  int64_t low, high;
} Port;

/* Its ports are its inputs, its outputs, and the extremes of each run of indices it computes. */
typedef struct {
  int first_port, inputs, outputs, checks;
  int first_call, calls;
  size_t arena_bytes;
} Variant;
