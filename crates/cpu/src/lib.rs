//! SIMD kernels chosen at run time, and their thread pool.
