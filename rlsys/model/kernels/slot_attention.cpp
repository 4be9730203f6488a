// Attention of each row's newest token to its slots in the cache, in float32. `slot_attention.py` calls it.
//
// A task is one key head of a few neighbouring rows, which it takes through the positions together. So a slot that
// they share comes from main memory once. A row's result does not depend on the other rows or on the threads.
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <vector>

using Vector = at::vec::Vectorized<float>;

constexpr long LANES = Vector::size();  // also the positions in a block
constexpr long VECTORS = SIZE / LANES;  // SIZE is that of a head, and is defined before this text
constexpr long MOST_ROWS = 8;  // in a task
constexpr long LINE = 16;  // floats in a cache line

// Writes the dot products of `query` with a block's `keys` to `scores`.
inline void score_block(const float* query, const float* const* keys, float* scores) {
  float sums[LANES * LANES], by_lane[LANES * LANES];
#pragma GCC unroll 16
  for (long key = 0; key < LANES; key++) {
    Vector sum(0.0f);
#pragma GCC unroll 16
    for (long i = 0; i < SIZE; i += LANES) sum = fmadd(Vector::loadu(query + i), Vector::loadu(keys[key] + i), sum);
    sum.store(sums + key * LANES);
  }
  at::vec::transpose_mxn<float, LANES, LANES>(sums, LANES, by_lane, LANES);
  Vector total(0.0f);
#pragma GCC unroll 16
  for (long lane = 0; lane < LANES; lane++) total = total + Vector::loadu(by_lane + lane * LANES);
  total.store(scores);
}

// Turns `count` scores into the softmax of their multiples by `scale`.
inline void softmax(float* scores, long count, float scale) {
  const float most = at::vec::reduce_all<float>([](Vector a, Vector b) { return maximum(a, b); }, scores, count);
  at::vec::map([=](Vector x) { return ((x - Vector(most)) * Vector(scale)).exp(); }, scores, scores, count);
  const float sum = at::vec::reduce_all<float>([](Vector a, Vector b) { return a + b; }, scores, count);
  at::vec::map([=](Vector x) { return x / Vector(sum); }, scores, scores, count);
}

// Adds the first `count` of a block's `values`, each times its weight, to `output`.
inline void add_block(const float* weights, const float* const* values, long count, float* output) {
  Vector sums[VECTORS];
#pragma GCC unroll 16
  for (long i = 0; i < VECTORS; i++) sums[i] = Vector::loadu(output + i * LANES);
  for (long at = 0; at < count; at++) {
#pragma GCC unroll 16
    for (long i = 0; i < VECTORS; i++) {
      sums[i] = fmadd(Vector(weights[at]), Vector::loadu(values[at] + i * LANES), sums[i]);
    }
  }
#pragma GCC unroll 16
  for (long i = 0; i < VECTORS; i++) sums[i].store(output + i * LANES);
}

// The slots that a row sees, in order.
struct Seen {
  const int32_t* slots;
  long count;
};

// Calls `visit(row, first position, count, addresses in pool)` for each block of each row, and fetches ahead.
template <typename Visit>
void visit_blocks(const Seen* rows, long row_count, const float* pool, long slot_stride, Visit visit) {
  long longest = 0;
  for (long row = 0; row < row_count; row++) longest = std::max(longest, rows[row].count);
  for (long start = 0; start < longest; start += LANES) {
    long fetched = -1;
    for (long row = 0; row < row_count; row++) {
      const auto [slots, count] = rows[row];
      if (start >= count) continue;
      const long ahead = start + 2 * LANES;
      if (ahead < count && slots[ahead] != fetched) {
        fetched = slots[ahead];
        for (long at = ahead; at < std::min(ahead + LANES, count); at++) {
          for (long i = 0; i < SIZE; i += LINE) __builtin_prefetch(pool + slots[at] * slot_stride + i, 0, 2);
        }
      }
      const float* addresses[LANES];  // a short block repeats its last
      for (long at = 0; at < LANES; at++) addresses[at] = pool + slots[std::min(start + at, count - 1)] * slot_stride;
      visit(row, start, std::min(LANES, count - start), addresses);
    }
  }
}

// `queries` and `result` are [rows, key_heads, heads_each, SIZE], and `keys` and `values` are [any, key_heads, SIZE].
// `slots` is [rows, capacity], of which a row sees the last `window` of the first `lengths[row]`.
extern "C" void kernel(const float* queries, const float* keys, const float* values, const int32_t* slots,
                       const int64_t* lengths, float* result, long rows, long key_heads, long heads_each,
                       long capacity, long window, float scale, long threads) {
  const long task_rows = std::clamp(rows * key_heads / (2 * threads), 1L, MOST_ROWS);
  const long room = capacity + LANES;  // for a head's scores, in whole blocks
#pragma omp parallel num_threads(threads)
  {
    std::vector<float> scores(task_rows * heads_each * room);
#pragma omp for collapse(2) schedule(dynamic)
    for (long first = 0; first < rows; first += task_rows) {
      for (long key_head = 0; key_head < key_heads; key_head++) {
        const long row_count = std::min(task_rows, rows - first);
        Seen seen[MOST_ROWS];
        for (long row = 0; row < row_count; row++) {
          const long count = std::min<long>(lengths[first + row], window);
          seen[row] = {slots + (first + row) * capacity + lengths[first + row] - count, count};
        }
        const auto scores_of = [&](long row, long head) { return &scores[(row * heads_each + head) * room]; };
        const auto offset = [&](long row, long head) {
          return (((first + row) * key_heads + key_head) * heads_each + head) * SIZE;
        };
        const auto score = [&](long row, long start, long, const float* const* block) {
          for (long head = 0; head < heads_each; head++) {
            score_block(queries + offset(row, head), block, scores_of(row, head) + start);
          }
        };
        const auto add = [&](long row, long start, long count, const float* const* block) {
          for (long head = 0; head < heads_each; head++) {
            add_block(scores_of(row, head) + start, block, count, result + offset(row, head));
          }
        };

        visit_blocks(seen, row_count, keys + key_head * SIZE, key_heads * SIZE, score);
        for (long row = 0; row < row_count; row++) {
          for (long head = 0; head < heads_each; head++) {
            softmax(scores_of(row, head), seen[row].count, scale);
            std::fill_n(result + offset(row, head), SIZE, 0.0f);
          }
        }
        visit_blocks(seen, row_count, values + key_head * SIZE, key_heads * SIZE, add);
      }
    }
  }
}
