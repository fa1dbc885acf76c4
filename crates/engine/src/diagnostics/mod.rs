//! Measures a model or a machine, and reports what an engine holds.

mod bench;
mod doctor;
mod draft_bench;
mod perplexity;
mod statistics;

pub use self::bench::{Bench, BenchReport};
pub use self::doctor::{Diagnosis, GpuDiagnosis, Health, doctor};
pub use self::draft_bench::DraftBenchRow;
pub use self::perplexity::{Divergence, Perplexity, PerplexityReport};
pub use self::statistics::Statistics;
