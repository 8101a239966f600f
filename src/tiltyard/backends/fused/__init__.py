"""Dense networks on the CPU, with every gradient written out: BLAS, and numba in between."""
