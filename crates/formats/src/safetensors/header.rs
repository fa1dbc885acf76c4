//! The header of one safetensors file: its length, then JSON that places each tensor.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::config::USE_GGUF;
use super::json_at;
use crate::disk::Shard;
use crate::tensor::{Place, checked_bytes};
use crate::{BlockType, Error};

const LENGTH_BYTES: u64 = 8;

/// A tensor under its own name, known to lie within its file.
pub(super) struct Entry {
    pub name: String,
    pub kind: BlockType,
    /// Outermost first.
    pub shape: Vec<usize>,
    pub place: Place,
}

/// The fields have defaults because `__metadata__` lies among the tensors.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Listed {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

/// Reads and checks the header of `shard`, which is file number `index` of its model.
pub(super) fn read(shard: &Shard, index: usize) -> Result<Vec<Entry>, Error> {
    let damaged = |cause: String| Error::damaged(&shard.path, cause);
    let cut =
        || damaged(format!("the file is cut short or is not safetensors: its header passes its {} bytes", shard.len()));
    let room = shard.len().checked_sub(LENGTH_BYTES).ok_or_else(cut)?;
    let mut length = [0; LENGTH_BYTES as usize];
    shard.read_at(0, &mut length)?;
    let length = Some(u64::from_le_bytes(length)).filter(|&length| length <= room).ok_or_else(cut)?;

    let mut listed: BTreeMap<String, Option<Listed>> = json_at(shard, LENGTH_BYTES, length)?;
    listed.remove("__metadata__");
    let listed: Vec<_> = listed.into_iter().map(|(name, tensor)| (name, tensor.unwrap_or_default())).collect();
    let base = LENGTH_BYTES + length;
    let mut entries = Vec::new();
    for (name, Listed { dtype, shape, data_offsets: (start, end) }) in &listed {
        let kind = match dtype.as_str() {
            "F32" => BlockType::F32,
            "F16" => BlockType::F16,
            "BF16" => BlockType::BF16,
            _ => {
                let cause = format!("the tensor {name} has the type {dtype:?}, and outcore reads F32, F16 and BF16");
                return Err(Error::refused(&shard.path, cause, USE_GGUF));
            }
        };
        if checked_bytes(kind, shape).and_then(|bytes| start.checked_add(bytes)) != Some(*end) {
            return Err(damaged(format!("the tensor {name} of shape {shape:?} does not fill bytes {start} to {end}")));
        }
        let place = Place { shard: index, offset: base.saturating_add(*start) };
        entries.push(Entry { name: name.clone(), kind, shape: shape.clone(), place });
    }
    let extents = listed.iter().map(|(name, tensor)| (tensor.data_offsets.0..tensor.data_offsets.1, name.as_str()));
    shard.check_extents(base, extents.collect())?;
    Ok(entries)
}
