//! Model architectures as lists of operations.
