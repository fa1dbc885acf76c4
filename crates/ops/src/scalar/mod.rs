//! The definition of each operation's bits. Every portable kernel, on every device, gives exactly these.
//!
//! Only additions, multiplications, comparisons and integer operations appear, each rounded once and in a fixed
//! order. Where a product is exact in f32, which the comments say, a kernel may fuse it with the addition.

mod attention;
mod history;
mod indexer;
pub mod math;
mod matrix;
mod recur;
mod route;
mod rows;
mod shortlist;
pub mod streams;

pub use attention::{Fold, attend, prepare_head, rotate};
pub use history::{Pooled, convolve, pool};
pub use indexer::{SCORED_LINES, choose_lines, index_scores};
pub use matrix::{InputBlock, matmul_floats, matmul_quantized, quantize};
pub use recur::{MatrixPasses, MatrixUpdate, RecurrentHead, RecurrentToken, ScalarPasses, recur};
pub use route::{Choice, route};
pub use rows::{add, add_tap, bias, cap, center, glu, moe_combine, norm};
pub use shortlist::{draw, rescore, shortlist};
