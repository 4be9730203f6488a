// The gradients of attention on a prefix tree, in float32. It follows `tree_attention.h`; `cpu_attention.py` calls it.
//
// Many blocks add to the gradient of one key. They do so in their order, so the sum does not depend on the threads.

// One head's queries in a block, with all that their gradients need.
struct alignas(64) QueryBlock {
  float query_rows[QUERIES * SIZE], output_grad_rows[QUERIES * SIZE];
  float queries[SIZE * QUERIES], output_grads[SIZE * QUERIES], query_grads[SIZE * QUERIES];
  float mean_weight_grads[QUERIES];  // FlashAttention's delta: by query, the dot product of output and its gradient
  const float* normalizers;

  void start(HeadRows head, const float* all_queries, const float* outputs, const float* all_output_grads) {
    head.read(all_queries, query_rows);
    head.read(all_output_grads, output_grad_rows);
    transpose<QUERIES, SIZE>(query_rows, queries);
    transpose<QUERIES, SIZE>(output_grad_rows, output_grads);
    std::fill_n(query_grads, SIZE * QUERIES, 0.0f);
    std::fill_n(mean_weight_grads, QUERIES, 0.0f);
    for (long row = 0; row < head.count; row++) {
      mean_weight_grads[row] = at::vec::map2_reduce_all<float>(
          [](Vector a, Vector b) { return a * b; }, [](Vector a, Vector b) { return a + b; },
          outputs + head.first + row * head.step, output_grad_rows + row * SIZE, SIZE);
    }
  }

  // Adds to its own gradients, and to the tile's `key_grads` and `value_grads` [keys, SIZE].
  void add(const KeyTile& tile, float scale, float* key_grads, float* value_grads) {
    alignas(64) float weights[TILE_KEYS * QUERIES], grads[TILE_KEYS * QUERIES];
    OverSize{tile.keys, queries, tile.count, SIZE}.write_to(weights);
    OverSize{tile.values, output_grads, tile.count, SIZE}.write_to(grads);
    for (long at = 0; at < tile.count * QUERIES; at += LANES) {
      const Vector weight = (tile.scores(weights, at, scale) - Vector::loadu(normalizers + at % QUERIES)).exp();
      const Vector centred = Vector::loadu(grads + at) - Vector::loadu(mean_weight_grads + at % QUERIES);
      weight.store(weights + at);
      (weight * centred * Vector(scale)).store(grads + at);  // now of the products of keys and queries
    }
    OverQueries{weights, output_grad_rows, tile.count, QUERIES}.add_to(value_grads);
    OverQueries{grads, query_rows, tile.count, QUERIES}.add_to(key_grads);
    OverKeys{tile.keys, grads, SIZE, tile.count}.add_to(query_grads);
  }

  void finish(HeadRows head, float* all_query_grads) {
    transpose<SIZE, QUERIES>(query_grads, query_rows);
    head.write(query_rows, all_query_grads);
  }
};

// Adds each of `count` rows to the row of its node in `totals`.
inline void add_to_nodes(const float* added, long count, const int64_t* nodes, float* totals) {
  for (long row = 0; row < count; row++) {
    float* total = totals + nodes[row] * SIZE;
#pragma omp simd
    for (long i = 0; i < SIZE; i++) total[i] += added[row * SIZE + i];
  }
}

// The arguments are those of the forward pass, and gradients of their shapes. `key_grads` and `value_grads` start at 0.
extern "C" void kernel(const float* queries, const float* keys, const float* values, const int64_t* starts,
                       const int64_t* nodes, const int32_t* viewers, const float* outputs, const float* normalizers,
                       const float* output_grads, float* query_grads, float* key_grads, float* value_grads, long count,
                       long node_count, long key_heads, long heads_each, float scale, long threads) {
  const long blocks = (count + QUERIES - 1) / QUERIES;
  const long heads = key_heads * heads_each;
#pragma omp parallel num_threads(threads)
  {
    KeyTile tile;
    std::vector<float> own_key_grads, own_value_grads;
    std::vector<QueryBlock> by_head(heads_each);
#pragma omp for ordered schedule(dynamic)
    for (long task = 0; task < blocks * key_heads; task++) {
      const long key_head = task / blocks;
      const long block = task % blocks;
      const long offset = key_head * node_count * SIZE;
      const long first = starts[block];
      const long seen = starts[block + 1] - first;
      const auto head = [&](long i) { return HeadRows(block, key_head * heads_each + i, count, heads); };
      own_key_grads.assign(seen * SIZE, 0.0f);
      own_value_grads.assign(seen * SIZE, 0.0f);
      for (long i = 0; i < heads_each; i++) {
        by_head[i].start(head(i), queries, outputs, output_grads);
        by_head[i].normalizers = normalizers + ((key_head * heads_each + i) * blocks + block) * QUERIES;
      }
      for (long key = 0; key < seen; key += TILE_KEYS) {
        tile.gather(keys + offset, values + offset, nodes + first + key, viewers + first + key, seen - key);
        for (QueryBlock& part : by_head) {
          part.add(tile, scale, &own_key_grads[key * SIZE], &own_value_grads[key * SIZE]);
        }
      }
      for (long i = 0; i < heads_each; i++) by_head[i].finish(head(i), query_grads);
#pragma omp ordered
      {
        add_to_nodes(own_key_grads.data(), seen, nodes + first, key_grads + offset);
        add_to_nodes(own_value_grads.data(), seen, nodes + first, value_grads + offset);
      }
    }
  }
}
