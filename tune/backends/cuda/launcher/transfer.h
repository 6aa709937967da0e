/* What the launcher passes to the kernel in transfer.cu. */
typedef struct {
  const void* source;
  void* target;
  long long bytes;
  /* For indices, each one's bytes, negated if they are unsigned. For other data, 0. */
  long long index_bytes;
  long long low, high;
  long long* report; /* In the host's memory. It gets an index that is outside [low, high). */
} Transfer;

typedef struct {
  Transfer each[MOST_TRANSFERS];
} Transfers;

#define TRANSFER_THREADS 256
