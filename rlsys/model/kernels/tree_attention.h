// What both passes of attention on a prefix tree share. The caller defines SIZE (of a head) and QUERIES (in a block).
//
// A task is one key head of one block of queries. It takes the block's keys a tile at a time, which stays in the cache.
// Scores are [keys, QUERIES], so a softmax runs down the columns, and each lane of a vector is a query.
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <vector>

using Vector = at::vec::Vectorized<float>;

constexpr long LANES = Vector::size();
constexpr long TILE_KEYS = 48;
constexpr long TILE_ROWS = 6;  // of two vectors each, so that 12 sums stay in registers

// The product of `left`, whose element (row, k) is at row * ROW_STEP + k * DEPTH_STEP, and `right` [depth, COLUMNS].
template <long ROW_STEP, long DEPTH_STEP, long COLUMNS>
struct Product {
  static constexpr long VECTORS = COLUMNS % (2 * LANES) ? 1 : 2;
  const float* left;
  const float* right;
  long rows, depth;

  void write_to(float* result) const { compute<false>(result); }
  void add_to(float* result) const { compute<true>(result); }

  template <bool ADDS>
  void compute(float* result) const {
    for (long row = 0; row < rows; row += TILE_ROWS) {
      for (long column = 0; column < COLUMNS; column += VECTORS * LANES) tile<ADDS, TILE_ROWS>(row, column, result);
    }
  }

  template <bool ADDS, long ROWS>
  void tile(long row, long column, float* result) const {
    if constexpr (ROWS > 1) {
      if (row + ROWS > rows) return tile<ADDS, ROWS - 1>(row, column, result);
    }
    const auto place = [&](long i) { return result + (row + i / VECTORS) * COLUMNS + column + i % VECTORS * LANES; };
    Vector sums[ROWS * VECTORS];
#pragma GCC unroll 12
    for (long i = 0; i < ROWS * VECTORS; i++) sums[i] = ADDS ? Vector::loadu(place(i)) : Vector(0.0f);
    for (long k = 0; k < depth; k++) {
#pragma GCC unroll 12
      for (long i = 0; i < ROWS * VECTORS; i++) {
        const Vector factor(left[(row + i / VECTORS) * ROW_STEP + k * DEPTH_STEP]);
        sums[i] = fmadd(factor, Vector::loadu(right + k * COLUMNS + column + i % VECTORS * LANES), sums[i]);
      }
    }
#pragma GCC unroll 12
    for (long i = 0; i < ROWS * VECTORS; i++) sums[i].store(place(i));
  }
};

// Each is named for the axis that it sums over.
using OverSize = Product<SIZE, 1, QUERIES>;     // [keys, SIZE] times [SIZE, QUERIES]
using OverKeys = Product<1, SIZE, QUERIES>;     // the transpose of [keys, SIZE] times [keys, QUERIES]
using OverQueries = Product<QUERIES, 1, SIZE>;  // [keys, QUERIES] times [QUERIES, SIZE]

template <long ROWS, long COLUMNS>
void transpose(const float* source, float* target) {
  for (long row = 0; row < ROWS; row += LANES) {
    for (long column = 0; column < COLUMNS; column += LANES) {
      const float* square = source + row * COLUMNS + column;
      at::vec::transpose_mxn<float, LANES, LANES>(square, COLUMNS, target + column * ROWS + row, ROWS);
    }
  }
}

inline void copy_row(const float* source, float* target) {
#pragma GCC unroll 16
  for (long i = 0; i < SIZE; i += LANES) Vector::loadu(source + i).store(target + i);
}

// One head's part of a tensor [queries, heads, SIZE], for the queries of one block.
struct HeadRows {
  long first, step, count;

  HeadRows(long block, long head, long queries, long heads)
      : first((block * QUERIES * heads + head) * SIZE),
        step(heads * SIZE),
        count(std::min(QUERIES, queries - block * QUERIES)) {}

  // Copies it to `rows` [QUERIES, SIZE]. The last block is filled up with zeros.
  void read(const float* tensor, float* rows) const {
    for (long row = 0; row < count; row++) copy_row(tensor + first + row * step, rows + row * SIZE);
    std::fill(rows + count * SIZE, rows + QUERIES * SIZE, 0.0f);
  }

  void write(const float* rows, float* tensor) const {
    for (long row = 0; row < count; row++) copy_row(rows + row * SIZE, tensor + first + row * step);
  }
};

// Some of a block's keys and values, and the bias that hides them from some of its queries.
struct alignas(64) KeyTile {
  float keys[TILE_KEYS * SIZE], values[TILE_KEYS * SIZE], bias[TILE_KEYS * QUERIES];
  long count;

  // Takes the first of `remaining` nodes. Bit q of a node's `viewers` says whether query q sees it.
  void gather(const float* all_keys, const float* all_values, const int64_t* nodes, const int32_t* viewers,
              long remaining) {
    count = std::min(TILE_KEYS, remaining);
    for (long key = 0; key < count; key++) {
      copy_row(all_keys + nodes[key] * SIZE, keys + key * SIZE);
      copy_row(all_values + nodes[key] * SIZE, values + key * SIZE);
      const int32_t bits = viewers[key];
#pragma omp simd
      for (int query = 0; query < QUERIES; query++) bias[key * QUERIES + query] = bits >> query & 1 ? 0.0f : -INFINITY;
    }
  }

  // Returns the scaled and masked scores at a place in `products` [count, QUERIES].
  Vector scores(const float* products, long at, float scale) const {
    return fmadd(Vector::loadu(products + at), Vector(scale), Vector::loadu(bias + at));
  }
};
