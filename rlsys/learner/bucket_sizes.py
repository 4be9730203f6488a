"""The sizes of a learner's working buffers, for itself and for those who plan its memory without loading DeepSpeed."""

# Small buckets are reused from the cache on a CPU; DeepSpeed's default would allocate 2 GB for each.
BUCKET_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 26}
LIVE_BUCKETS = 8  # at stage 3, a rank gathers weights ahead of their use while it has fewer than this many
STEP_BUCKETS = 4  # at stage 3, the optimiser steps through a rank's part by this many at a time
SNAPSHOT_SHARE = 0.5  # of a node's free main memory, the most that copies for a checkpoint take
