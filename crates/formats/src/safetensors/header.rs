//! The header of one safetensors file: its length, then JSON that places each tensor.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::config::USE_GGUF;
use super::json_at;
use crate::disk::Shard;
use crate::source::{CODE_BYTES, FileOffset, Source};
use crate::{BlockType, Error, Tensor};

const LENGTH_BYTES: u64 = 8;
/// The largest models have about 500 experts in a layer.
const MAX_EXPERTS: usize = 4096;
/// How the names of MXFP4's two planes end.
const PLANES: [&str; 2] = ["proj_blocks", "proj_scales"];

/// A tensor under its own name, known to lie within its file.
pub(super) struct Entry {
    pub name: String,
    /// A plane of bytes counts as MXFP4.
    pub kind: BlockType,
    /// The dimensions, outermost first.
    pub shape: Vec<usize>,
    pub source: Source,
}

impl Entry {
    /// The entry as a tensor, or `None` if it is not a vector, a matrix or a stack.
    pub fn tensor(&self, name: String) -> Option<Tensor> {
        self.tensor_of_shape(name, &self.shape)
    }

    /// The entry as a tensor of this `shape`, which must have as many values as the entry's own.
    pub fn tensor_of_shape(&self, name: String, shape: &[usize]) -> Option<Tensor> {
        let (stack, rows, columns) = match *shape {
            [columns] => (1, 1, columns),
            [rows, columns] => (1, rows, columns),
            [stack, rows, columns] if stack <= MAX_EXPERTS => (stack, rows, columns),
            _ => return None,
        };
        Some(Tensor { name, kind: self.kind, columns, rows, stack, source: self.source.clone() })
    }

    pub fn misshapen(&self, folder: &Path) -> Error {
        Error::layout(
            folder,
            format!("the shape {:?} of the tensor {} does not fit the settings", self.shape, self.name),
        )
    }
}

/// The fields have defaults because `__metadata__` lies among the tensors.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Listed {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

/// Reads and checks the header of `shard`, which is file number `index` of its model. Tensors that are
/// not `wanted` may have any type.
pub(super) fn read(shard: &Shard, index: usize, wanted: impl Fn(&str) -> bool) -> Result<Vec<Entry>, Error> {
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
    for (name, Listed { dtype, shape, data_offsets: (start, end) }) in listed.iter().filter(|(name, _)| wanted(name)) {
        let kind = match dtype.as_str() {
            "F32" => BlockType::F32,
            "F16" => BlockType::F16,
            "BF16" => BlockType::BF16,
            "U8" if PLANES.iter().any(|plane| name.ends_with(plane)) => BlockType::MXFP4,
            _ => {
                let cause = format!("the tensor {name} has the type {dtype:?}, and outcore reads F32, F16 and BF16");
                return Err(Error::refused(&shard.path, cause, USE_GGUF));
            }
        };
        if shape.contains(&0) {
            return Err(Error::layout(&shard.path, format!("the tensor {name} is empty")));
        }
        let size = if kind.is_quantized() { 1 } else { kind.bytes(1) as u64 };
        let bytes = shape.iter().try_fold(size, |bytes, &count| bytes.checked_mul(count as u64));
        if bytes.and_then(|bytes| start.checked_add(bytes)) != Some(*end) {
            return Err(damaged(format!("the tensor {name} of shape {shape:?} does not fill bytes {start} to {end}")));
        }
        let location = FileOffset { shard: index, offset: base.saturating_add(*start) };
        entries.push(Entry { name: name.clone(), kind, shape: shape.clone(), source: Source::Whole(location) });
    }
    let extents = listed.iter().map(|(name, tensor)| (tensor.data_offsets.0..tensor.data_offsets.1, name.as_str()));
    shard.check_extents(base, extents.collect())?;
    Ok(entries)
}

/// Makes one entry, under the codes' name, of codes [expert, row, block, 16] and their scales [expert, row, block].
pub(super) fn join_planes(folder: &Path, entries: Vec<Entry>) -> Result<Vec<Entry>, Error> {
    let (planes, mut entries): (Vec<_>, Vec<_>) = entries.into_iter().partition(|entry| entry.kind.is_quantized());
    let by_name: BTreeMap<&str, &Entry> = planes.iter().map(|plane| (plane.name.as_str(), plane)).collect();
    for plane in &planes {
        let stem = PLANES.iter().find_map(|ending| plane.name.strip_suffix(ending)).unwrap_or_default();
        let [Some(codes), Some(scales)] = PLANES.map(|ending| by_name.get(format!("{stem}{ending}").as_str())) else {
            return Err(Error::layout(folder, format!("{} lacks the other half of its MXFP4 blocks", plane.name)));
        };
        if plane.name != codes.name {
            continue;
        }
        let (&[stack, rows, blocks, CODE_BYTES], Source::Whole(at), Source::Whole(scales_at)) =
            (&codes.shape[..], &codes.source, &scales.source)
        else {
            return Err(codes.misshapen(folder));
        };
        if scales.shape != [stack, rows, blocks] {
            return Err(scales.misshapen(folder));
        }
        let shape = vec![stack, rows, blocks * 2 * CODE_BYTES];
        let source = Source::Planes { codes: *at, scales: *scales_at };
        entries.push(Entry { name: codes.name.clone(), kind: codes.kind, shape, source });
    }
    Ok(entries)
}
