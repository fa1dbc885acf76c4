//! The header of one safetensors file: its length, then JSON that places each tensor.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::config::USE_GGUF;
use super::json_at;
use crate::disk::Shard;
use crate::planes::Dtype;
use crate::source::{FileOffset, Source};
use crate::{BlockType, Error, KeyPatterns, Tensor};

const LENGTH_BYTES: u64 = 8;
/// The largest models have about 500 experts in a layer.
pub(super) const MAX_EXPERTS: usize = 4096;

/// The tensors that hold indices, or the constants of a hash.
const INTEGERS: KeyPatterns =
    KeyPatterns("*.tid2eid *.layer_multipliers *.ngram_heads_offsets *.ngram_heads_vocab_sizes d2t");

/// A tensor as its file has it, known to lie within that file.
pub(super) struct Stored {
    pub name: String,
    pub dtype: Dtype,
    /// The dimensions, outermost first.
    pub shape: Vec<usize>,
    pub at: FileOffset,
}

impl Stored {
    /// Refuses a tensor that has no values by itself.
    pub fn entry(&self, shard: &Shard) -> Result<Entry, Error> {
        let kind = match self.dtype {
            Dtype::I32 | Dtype::I64 if INTEGERS.matches(&self.name) => {
                let source = Source::Integers { at: self.at, size: self.dtype.bytes() };
                return Ok(Entry { name: self.name.clone(), kind: BlockType::F32, shape: self.shape.clone(), source });
            }
            Dtype::F32 => BlockType::F32,
            Dtype::F16 => BlockType::F16,
            Dtype::BF16 => BlockType::BF16,
            other => return Err(unknown_type(shard, &self.name, &format!("{other:?}"))),
        };
        Ok(Entry { name: self.name.clone(), kind, shape: self.shape.clone(), source: Source::Whole(self.at) })
    }

    pub fn items(&self) -> usize {
        self.shape.iter().product()
    }

    /// Where one of `count` equal parts starts. A single item serves for all parts.
    pub fn part(&self, index: usize, count: usize) -> FileOffset {
        self.at.after(self.items() / count * index * self.dtype.bytes())
    }
}

fn unknown_type(shard: &Shard, name: &str, dtype: &str) -> Error {
    let known = "F32, F16 and BF16, and 4-bit and FP8 (E4M3) matrices with their scales";
    Error::refused(
        &shard.path,
        format!("the tensor {name} has the type {dtype:?}, and outcore reads {known}"),
        USE_GGUF,
    )
}

/// Values under transformers' name for them: a stored tensor, or all those of a quantized matrix.
pub(super) struct Entry {
    pub name: String,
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

    /// The rows of all `parts` as one matrix, or `None` unless they are matrices of one type and width.
    pub fn joined(name: &str, parts: &[Self]) -> Option<Self> {
        let first = parts.first()?;
        let mut rows = 0;
        let mut matrices = Vec::new();
        for part in parts {
            let fits = part.kind == first.kind && part.shape.len() == 2 && part.shape.last() == first.shape.last();
            matrices.push((rows, part.tensor(part.name.clone()).filter(|_| fits)?));
            rows += part.shape[0];
        }
        let shape = vec![rows, first.shape[1]];
        Some(Self { name: name.into(), kind: first.kind, shape, source: Source::Joined(matrices.into()) })
    }

    /// Replaces the two matrices whose names end with `halves` by one, `name`, that has their columns side by side. It
    /// leaves entries that have neither.
    pub fn join_columns(entries: &mut Vec<Self>, halves: [&str; 2], name: &str, folder: &Path) -> Result<(), Error> {
        let mut take = |half| entries.iter().position(|it| it.name.ends_with(half)).map(|at| entries.swap_remove(at));
        let (left, right) = match halves.map(&mut take) {
            [None, None] => return Ok(()),
            [Some(left), Some(right)] => (left, right),
            _ => return Err(Error::layout(folder, format!("the weights have only one of {}", halves.join(" and ")))),
        };
        let matrix = |half: &Self| half.tensor(half.name.clone()).filter(|_| half.shape == left.shape);
        let halves = matrix(&left).zip(matrix(&right)).filter(|_| left.shape.len() == 2);
        let (first, second) = halves.ok_or_else(|| right.misshapen(folder))?;
        let Tensor { kind, columns, rows, source, .. } = first.beside(&second);
        entries.push(Self { name: name.into(), kind, shape: vec![rows, columns], source });
        Ok(())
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
pub(super) fn read(shard: &Shard, index: usize, wanted: impl Fn(&str) -> bool) -> Result<Vec<Stored>, Error> {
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
        let dtype = Dtype::named(dtype).ok_or_else(|| unknown_type(shard, name, dtype))?;
        if shape.contains(&0) {
            return Err(Error::layout(&shard.path, format!("the tensor {name} is empty")));
        }
        let bytes = shape.iter().try_fold(dtype.bytes() as u64, |bytes, &count| bytes.checked_mul(count as u64));
        if bytes.and_then(|bytes| start.checked_add(bytes)) != Some(*end) {
            return Err(damaged(format!("the tensor {name} of shape {shape:?} does not fill bytes {start} to {end}")));
        }
        let at = FileOffset { shard: index, offset: base.saturating_add(*start) };
        entries.push(Stored { name: name.clone(), dtype, shape: shape.clone(), at });
    }
    let extents = listed.iter().map(|(name, tensor)| (tensor.data_offsets.0..tensor.data_offsets.1, name.as_str()));
    shard.check_extents(base, extents.collect())?;
    Ok(entries)
}
