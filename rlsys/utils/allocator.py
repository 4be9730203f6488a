"""glibc's settings for a process that runs a model on the CPU. It reads them when the process starts."""

ALLOCATOR = {
    # By default, glibc hands each large tensor back to the kernel, so every step pays for its page faults again.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(16 << 30),
    # The heaps of other threads than the main one, such as an engine's, are handed back whatever the threshold.
    "MALLOC_ARENA_MAX": "1",
    # With huge pages, a large matrix product misses the table of addresses less often.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
