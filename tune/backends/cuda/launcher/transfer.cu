// Copies tensors between the caller's memory and the arena.
// A row of the grid takes one tensor. transfer.h is put before this text.

#define EACH(i, count)                                                               \
  for (long long i = (long long)blockIdx.x * TRANSFER_THREADS + threadIdx.x; i < count; \
       i += (long long)gridDim.x * TRANSFER_THREADS)

// Whole words, and then the few bytes that are left.
template <typename Word> __device__ void copy(const Transfer& job) {
  const long long words = job.bytes / (long long)sizeof(Word), done = words * sizeof(Word);
  EACH(i, words) ((Word*)job.target)[i] = ((const Word*)job.source)[i];
  EACH(i, job.bytes - done) ((char*)job.target)[done + i] = ((const char*)job.source)[done + i];
}

// A bad index is reported and replaced, so the kernels after this one can trust what they read.
template <typename Index> __device__ void copy_indices(const Transfer& job) {
  EACH(i, job.bytes / (long long)sizeof(Index)) {
    const long long index = ((const Index*)job.source)[i];
    if (index < job.low || index >= job.high) *(volatile long long*)job.report = index;
    ((Index*)job.target)[i] = index < job.low ? job.low : index < job.high ? index : job.high - 1;
  }
}

extern "C" __global__ void __launch_bounds__(256) transfer(const __grid_constant__ Transfers jobs) {
  const Transfer& job = jobs.each[blockIdx.y];
  const unsigned long long both = (unsigned long long)job.source | (unsigned long long)job.target;
  if (job.index_bytes == 8) copy_indices<long long>(job);
  else if (job.index_bytes == 4) copy_indices<int>(job);
  else if (job.index_bytes == 2) copy_indices<short>(job);
  else if (job.index_bytes == 1) copy_indices<signed char>(job);
  else if (job.index_bytes == -1) copy_indices<unsigned char>(job);
  else if (both % 16 == 0) copy<uint4>(job);
  else if (both % 4 == 0) copy<unsigned>(job);
  else copy<char>(job);
}
