// The PTX instructions that run inside a kernel's own code, as assembly.py calls them.
#pragma once

namespace ptx {

template <unsigned Bytes> struct alignas(Bytes) Word {
  char bytes[Bytes];
};

template <unsigned Bytes> void copy(unsigned address, const void* source, unsigned read = Bytes) {
  if (read && read != Bytes) emulator::fail(emulator::kIllegalInstruction, "a partial cp.async");
  Word<Bytes> data = {};
  if (read) data = *static_cast<const Word<Bytes>*>(source);
  emulator::start_copy(emulator::shared_at(address, Bytes), &data, Bytes);
}

template <unsigned Bytes, typename... T> void load(emulator::Reach reach, unsigned address, T&... values) {
  const char* next = emulator::shared_at(address, Bytes * sizeof...(T), reach);
  ((values = {}, memcpy(&values, next, Bytes), next += Bytes), ...);
}

template <unsigned Bytes, typename... T> void store(emulator::Reach reach, unsigned address, T... values) {
  char* next = emulator::shared_at(address, Bytes * sizeof...(T), reach);
  ((memcpy(next, &values, Bytes), next += Bytes), ...);
}

// A register of type b32 may be a float on one side and an integer on the other.
template <typename To, typename From> void move(To& to, From from) {
  if constexpr (sizeof(To) == sizeof(From)) memcpy(&to, &from, sizeof to);
  else to = from;
}

inline float flush(float x) { return fabsf(x) < 0x1p-126f ? 0 : x; }

inline emulator::Dim place_in_cluster() {
  const emulator::Dim size = emulator::cluster_size;
  return {blockIdx.x % size.x, blockIdx.y % size.y, blockIdx.z % size.z};
}

inline emulator::Dim place_of_cluster() {
  const emulator::Dim size = emulator::cluster_size;
  return {blockIdx.x / size.x, blockIdx.y / size.y, blockIdx.z / size.z};
}

// Of an 8×8 matrix of 16-bit values, lane 4r + q holds columns 2q and 2q + 1 of row r in one register.
union Pair {
  unsigned bits;
  unsigned short values[2];
};

template <bool Transposed, typename... T> void load_matrices(unsigned address, T&... registers) {
  struct Lane {
    unsigned address;
    Pair pairs[sizeof...(T)];
  } mine = {address, {}};
  emulator::with_warp(
      [](void** lanes) {
        for (int source = 0; source < 8 * sizeof...(T); ++source) {
          unsigned short line[8];
          memcpy(line, emulator::shared_at(static_cast<Lane*>(lanes[source])->address, 16), 16);
          for (int i = 0; i < 8; ++i) {
            const int row = Transposed ? i : source % 8, column = Transposed ? source % 8 : i;
            Lane* holder = static_cast<Lane*>(lanes[4 * row + column / 2]);
            holder->pairs[source / 8].values[column % 2] = line[i];
          }
        }
      },
      &mine);
  const Pair* next = mine.pairs;
  ((registers = next++->bits), ...);
}

// a[2i + j] is the left matrix's block of depth i and rows j; b[i] is the right one's, transposed.
// The sums are two such blocks, of rows 0 to 7 and 8 to 15.
struct Fragments {
  unsigned a[4], b[2];
  float sums[4];
};

template <typename T> float widen(const unsigned& pair, int i) { return reinterpret_cast<const T*>(&pair)[i]; }

template <typename T, int Depth> void multiply(void** lanes) {
  float left[16][Depth], right[Depth][8], product[16][8] = {};
  for (int lane = 0; lane < emulator::kWarp; ++lane) {
    const Fragments& own = *static_cast<Fragments*>(lanes[lane]);
    for (int i = 0; i < Depth / 4; ++i) {
      const int block = i / 2, k = 8 * block + lane % 4 * 2 + i % 2;
      left[lane / 4][k] = widen<T>(own.a[2 * block], i % 2);
      left[lane / 4 + 8][k] = widen<T>(own.a[2 * block + 1], i % 2);
      right[k][lane / 4] = widen<T>(own.b[block], i % 2);
    }
  }
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < Depth; ++k)
      for (int column = 0; column < 8; ++column) product[row][column] += left[row][k] * right[k][column];
  for (int lane = 0; lane < emulator::kWarp; ++lane)
    for (int i = 0; i < 4; ++i)
      static_cast<Fragments*>(lanes[lane])->sums[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

template <typename T, int Depth> void mma(float& d0, float& d1, float& d2, float& d3, Fragments own) {
  emulator::with_warp(multiply<T, Depth>, &own);
  d0 = own.sums[0], d1 = own.sums[1], d2 = own.sums[2], d3 = own.sums[3];
}

constexpr unsigned kTf32Bits = ~0u << 13;

// Ties go away from zero.
inline unsigned round_to_tf32(float x) {
  return x != x ? 0x7fffe000 : (__float_as_uint(x) + (1 << 12)) & kTf32Bits;
}

// Lane 4r + q holds depths q and q + 4 of line r. The last bits of each are not read.
inline void multiply_tf32(void** lanes) {
  const auto lane = [lanes](int number) -> Fragments& { return *static_cast<Fragments*>(lanes[number]); };
  for (int row = 0; row < 16; ++row)
    for (int column = 0; column < 8; ++column) {
      float product = 0;
      for (int k = 0; k < 8; ++k)
        product += __uint_as_float(lane(row % 8 * 4 + k % 4).a[k / 4 * 2 + row / 8] & kTf32Bits) *
                   __uint_as_float(lane(column * 4 + k % 4).b[k / 4] & kTf32Bits);
      lane(row % 8 * 4 + column / 2).sums[row / 8 * 2 + column % 2] += product;
    }
}

inline void mma_tf32(float& d0, float& d1, float& d2, float& d3, Fragments own) {
  emulator::with_warp(multiply_tf32, &own);
  d0 = own.sums[0], d1 = own.sums[1], d2 = own.sums[2], d3 = own.sums[3];
}

// Of a block of 8 lines by 16 bytes, lane 4r + q holds bytes 4q to 4q + 3 of line r in one register.
// The left matrix's blocks go down first, and then along the depth.
struct ByteFragments {
  unsigned a[4], b[2], sums[4];
};

template <typename A, typename B, int Rows, int Depth> void multiply_bytes(void** lanes) {
  const auto lane = [lanes](int number) -> ByteFragments& { return *static_cast<ByteFragments*>(lanes[number]); };
  for (int row = 0; row < Rows; ++row)
    for (int column = 0; column < 8; ++column)
      for (int k = 0; k < Depth; ++k) {
        const unsigned a = lane(row % 8 * 4 + k % 16 / 4).a[k / 16 * (Rows / 8) + row / 8];
        const unsigned b = lane(column * 4 + k % 16 / 4).b[k / 16];
        lane(row % 8 * 4 + column / 2).sums[row / 8 * 2 + column % 2] += A(a >> k % 4 * 8) * B(b >> k % 4 * 8);
      }
}

template <typename A, typename B, int Rows, int Depth, typename... T> void mma_bytes(ByteFragments own, T&... sums) {
  emulator::with_warp(multiply_bytes<A, B, Rows, Depth>, &own);
  const unsigned* next = own.sums;
  ((sums = *next++), ...);
}

}  // namespace ptx
