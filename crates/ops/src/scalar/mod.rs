//! The definition of each operation's bits. Every portable kernel, on every device, gives exactly these.
//!
//! Only additions, multiplications, comparisons and integer operations appear, each rounded once and in a fixed
//! order. Where a product is exact in f32, which the comments say, a kernel may fuse it with the addition.

mod attention;
mod delta;
pub mod math;
mod matrix;
mod route;
mod rows;

pub use attention::{Fold, attend, prepare_head};
pub use delta::{DeltaHead, DeltaToken, recur};
pub use matrix::{InputBlock, matmul_floats, matmul_quantized, quantize};
pub use route::{Choice, route};
pub use rows::{add, bias, cap, glu, moe_combine, norm};
