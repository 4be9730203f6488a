// Attention on a prefix tree, in float32. It follows `tree_attention.h`, and `cpu_attention.py` calls it.

constexpr float LOWEST_SCORE = -1e30f;  // finite, since a query may see nothing of a tile

// One head's attention to the tiles so far: by query, the greatest score, and the sum of weights relative to that.
struct alignas(64) RunningSoftmax {
  float queries[SIZE * QUERIES], outputs[SIZE * QUERIES];
  float greatest[QUERIES], total[QUERIES];

  void start(const float* query_rows) {
    transpose<QUERIES, SIZE>(query_rows, queries);
    std::fill_n(outputs, SIZE * QUERIES, 0.0f);
    std::fill_n(greatest, QUERIES, LOWEST_SCORE);
    std::fill_n(total, QUERIES, 0.0f);
  }

  void add(const KeyTile& tile, float scale) {
    alignas(64) float weights[TILE_KEYS * QUERIES];
    OverSize{tile.keys, queries, tile.count, SIZE}.write_to(weights);
    const long end = tile.count * QUERIES;
    for (long query = 0; query < QUERIES; query += LANES) {
      const Vector before = Vector::loadu(greatest + query);
      Vector most = before;
      for (long at = query; at < end; at += QUERIES) most = at::vec::clamp_min(most, tile.scores(weights, at, scale));
      const Vector shrink = (before - most).exp();
      Vector sum = Vector::loadu(total + query) * shrink;
      for (long at = query; at < end; at += QUERIES) {
        const Vector weight = (tile.scores(weights, at, scale) - most).exp();
        weight.store(weights + at);
        sum = sum + weight;
      }
      most.store(greatest + query);
      sum.store(total + query);
      scale_outputs(query, shrink);
    }
    OverKeys{tile.values, weights, SIZE, tile.count}.add_to(outputs);
  }

  // Writes `output_rows` [QUERIES, SIZE], and the logarithm of each softmax's denominator.
  void finish(float* output_rows, float* normalizers) {
    for (long query = 0; query < QUERIES; query += LANES) {
      // A real query's total is 1 at least. This keeps those that fill up the last block finite.
      const Vector sum = at::vec::maximum(Vector::loadu(total + query), Vector(1.0f));
      scale_outputs(query, Vector(1.0f) / sum);
      (Vector::loadu(greatest + query) + sum.log()).store(normalizers + query);
    }
    transpose<SIZE, QUERIES>(outputs, output_rows);
  }

  void scale_outputs(long query, Vector factor) {
    for (long at = query; at < SIZE * QUERIES; at += QUERIES) {
      (Vector::loadu(outputs + at) * factor).store(outputs + at);
    }
  }
};

// `queries` and `outputs` are [count, heads, SIZE], and `keys` and `values` are [key_heads, node_count, SIZE].
// Block b sees `nodes` and `viewers` from `starts[b]` to `starts[b + 1]`. `normalizers` is [heads, blocks, QUERIES].
extern "C" void kernel(const float* queries, const float* keys, const float* values, const int64_t* starts,
                       const int64_t* nodes, const int32_t* viewers, float* outputs, float* normalizers, long count,
                       long node_count, long key_heads, long heads_each, float scale, long threads) {
  const long blocks = (count + QUERIES - 1) / QUERIES;
  const long heads = key_heads * heads_each;
#pragma omp parallel num_threads(threads)
  {
    KeyTile tile;
    alignas(64) float rows[QUERIES * SIZE];
    std::vector<RunningSoftmax> softmaxes(heads_each);
#pragma omp for schedule(dynamic)
    for (long task = 0; task < blocks * key_heads; task++) {
      const long key_head = task / blocks;
      const long block = task % blocks;
      const long offset = key_head * node_count * SIZE;
      for (long i = 0; i < heads_each; i++) {
        HeadRows(block, key_head * heads_each + i, count, heads).read(queries, rows);
        softmaxes[i].start(rows);
      }
      for (long at = starts[block]; at < starts[block + 1]; at += TILE_KEYS) {
        tile.gather(keys + offset, values + offset, nodes + at, viewers + at, starts[block + 1] - at);
        for (RunningSoftmax& softmax : softmaxes) softmax.add(tile, scale);
      }
      for (long i = 0; i < heads_each; i++) {
        const long head = key_head * heads_each + i;
        softmaxes[i].finish(rows, normalizers + (head * blocks + block) * QUERIES);
        HeadRows(block, head, count, heads).write(rows, outputs);
      }
    }
  }
}
