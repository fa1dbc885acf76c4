//! GGUF and safetensors as one view of named tensors and settings.
//!
//! [`ModelFile::open`] reads and checks the headers, and no weights. The view is always in GGUF's conventions: its
//! tensor names, its setting keys, its order of query and key rows, and experts stacked into one [`Tensor`]. A folder
//! of safetensors is converted as it is read, so nothing above this crate knows two formats, and [`write_quantized`]
//! only copies the view. An [`AdapterFile`] follows the same conventions.

mod adapter;
mod block_type;
mod codebook;
mod codec;
mod disk;
mod drafter_files;
mod error;
pub mod file_names;
mod gguf;
mod keys;
mod latent;
mod model_file;
mod planes;
mod safetensors;
mod selection;
mod settings;
mod source;
mod tensor;
pub mod token_type;
mod value;
mod watch;

pub use adapter::{AdapterFile, LowRank};
pub use block_type::BlockType;
pub use codebook::{Codebook, E4M3_UNIT, Grid, e4m3_units};
pub use codec::{dequantize, quantize};
pub use drafter_files::{drafters_alone, drafters_among, drafters_beside, is_named_as_drafter};
pub use error::Error;
pub use gguf::{IfExists, QUANTIZE_TYPES, write_quantized};
pub use keys::{JsonKeys, KeyLog, KeyPatterns};
pub use model_file::{Files, ModelFile};
pub use safetensors::read_json;
pub use settings::Settings;
pub use tensor::Tensor;
pub use value::{Array, Strings, Value};
pub use watch::Hashed;
