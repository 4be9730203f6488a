"""The settings that keep BLAS and OpenMP from starting threads. They read them when they are loaded."""

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
