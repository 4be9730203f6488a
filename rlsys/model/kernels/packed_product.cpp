// A few rows times a large matrix, in float32: the product of a decoding step. `packed_linears.py` calls it.
//
// The matrix does not fit any cache. Libraries wait for each part of it and then multiply, so the two times add up.
// Here it lies in panels of columns, in the order of use, and the next panel is fetched while this one is multiplied.
// Each result is summed in one order, whatever the other rows and the number of threads.
#include <ATen/cpu/vec/vec.h>

using Vector = at::vec::Vectorized<float>;

constexpr long LANES = Vector::size();
constexpr long PANEL = 16;  // columns, as in `packed_linears.py`: one cache line
constexpr long TILE_ROWS = 12 * LANES / PANEL;  // 12 sums stay in registers

// Multiplies ROWS rows by one panel [depth, PANEL], and fetches `fetch_step` floats of `upcoming` for each of `depth`.
template <long ROWS>
void multiply_tile(long count, const float* rows, const float* panel, float* result, long depth, long columns,
                   const float* upcoming, long fetch_step) {
  if constexpr (ROWS > 1) {
    if (count < ROWS) return multiply_tile<ROWS - 1>(count, rows, panel, result, depth, columns, upcoming, fetch_step);
  }
  constexpr long VECTORS = PANEL / LANES;
  Vector sums[ROWS * VECTORS];
#pragma GCC unroll 12
  for (long i = 0; i < ROWS * VECTORS; i++) sums[i] = Vector(0.0f);
  for (long k = 0; k < depth; k++) {
    __builtin_prefetch(upcoming + k * fetch_step, 0, 2);
#pragma GCC unroll 12
    for (long i = 0; i < ROWS * VECTORS; i++) {
      const Vector weights = Vector::loadu(panel + k * PANEL + i % VECTORS * LANES);
      sums[i] = at::vec::fmadd(Vector(rows[i / VECTORS * depth + k]), weights, sums[i]);
    }
  }
#pragma GCC unroll 12
  for (long i = 0; i < ROWS * VECTORS; i++) sums[i].store(result + i / VECTORS * columns + i % VECTORS * LANES);
}

// `rows` is [count, depth], `panels` is [columns / PANEL, depth, PANEL], and `result` is [count, columns].
extern "C" void kernel(const float* rows, const float* panels, float* result, long count, long depth, long columns,
                       long threads) {
  const long tiles = (count + TILE_ROWS - 1) / TILE_ROWS;
  const long fetch_step = (PANEL + tiles - 1) / tiles;  // each tile fetches its share
#pragma omp parallel for num_threads(threads) schedule(static)
  for (long column = 0; column < columns; column += PANEL) {
    const float* panel = panels + column * depth;
    for (long tile = 0; tile < tiles; tile++) {
      const long first = tile * count / tiles;
      const long stop = (tile + 1) * count / tiles;
      const float* upcoming = panel + (PANEL + tile * fetch_step) * depth;
      multiply_tile<TILE_ROWS>(stop - first, rows + first * depth, panel, result + first * columns + column, depth,
                               columns, upcoming, fetch_step);
    }
  }
}
