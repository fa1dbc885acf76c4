//! The header of one GGUF file.

use std::ops::Range;

use super::ollama::FIRST_MXFP4;
use super::wire::Reader;
use super::{ALIGNMENT_KEY, DEFAULT_ALIGNMENT, I32, I64, MAGIC};
use crate::disk::Shard;
use crate::source::{FileOffset, Source};
use crate::tensor::{TOKEN_MAP, checked_bytes, is_index_table};
use crate::{BlockType, Error, Settings, Tensor};

/// The most settings, and the most tensors. The largest models have a hundred of the one and a few thousand of the
/// other.
const MAX_ENTRIES: u64 = 1 << 17;
const MAX_DIMENSIONS: u32 = 4;

/// The types that GGUF defines and [`BlockType`] lacks, so that a refusal can name them.
#[rustfmt::skip]
const OTHER_TYPES: [(u32, &str); 10] = [
    (9, "Q8_1"), (15, "Q8_K"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"),
    (34, "TQ1_0"), (35, "TQ2_0"), (41, "Q1_0"),
];

/// A tensor as the header lists it.
struct Entry {
    name: String,
    kind: BlockType,
    /// The bytes of each number, if it is a table of integers.
    integer_bytes: Option<usize>,
    is_first_mxfp4: bool,
    /// Columns, rows, and two more that make up the stack.
    dimensions: [usize; MAX_DIMENSIONS as usize],
    /// The tensor's bytes, counted from the end of the padded header.
    bytes: Range<u64>,
}

/// Reads and checks the header of `shard`, which is file number `index` of its model.
pub(super) fn read(shard: &Shard, index: usize) -> Result<(Settings, Vec<Tensor>), Error> {
    let mut reader = Reader::new(shard);
    read_signature(shard, &mut reader)?;
    let tensor_count: u64 = reader.take()?;
    let setting_count: u64 = reader.take()?;
    if tensor_count.max(setting_count) > MAX_ENTRIES {
        let counts = format!("{tensor_count} tensors and {setting_count} settings");
        return Err(reader.damaged(format!("it claims {counts}, and the limit is {MAX_ENTRIES} of each")));
    }

    let mut settings = Settings::new();
    for _ in 0..setting_count {
        let key: String = reader.take()?;
        if settings.insert(&key, reader.take::<crate::Value>()?).is_some() {
            return Err(reader.damaged(format!("the setting {key} is given twice")));
        }
    }
    let entries = (0..tensor_count).map(|_| read_entry(shard, &mut reader)).collect::<Result<Vec<_>, _>>()?;

    let alignment = settings.count(ALIGNMENT_KEY)?.unwrap_or(DEFAULT_ALIGNMENT) as u64;
    if !alignment.is_power_of_two() {
        return Err(Error::layout(&shard.path, format!("{ALIGNMENT_KEY} is {alignment}, which is not a power of two")));
    }
    if let Some(entry) = entries.iter().find(|entry| entry.bytes.start % alignment != 0) {
        return Err(reader.damaged(format!("the tensor {} is not aligned to {alignment} bytes", entry.name)));
    }
    let base = reader.position().next_multiple_of(alignment);
    shard.check_extents(base, entries.iter().map(|entry| (entry.bytes.clone(), entry.name.as_str())).collect())?;

    let tensors = entries.into_iter().map(|Entry { name, kind, integer_bytes, is_first_mxfp4, dimensions, bytes }| {
        let [columns, rows, inner, outer] = dimensions;
        let at = FileOffset { shard: index, offset: base + bytes.start };
        let source = match (integer_bytes, kind.factor_bytes()) {
            (Some(size), _) => Source::Integers { at, size },
            _ if is_first_mxfp4 => Source::NeighbouringCodes(at),
            (None, 0) => Source::Whole(at),
            _ => Source::Factored { blocks: at, factors: None },
        };
        Tensor { name, kind, columns, rows, stack: inner * outer, source }
    });
    Ok((settings, tensors.collect()))
}

fn read_signature(shard: &Shard, reader: &mut Reader<'_>) -> Result<(), Error> {
    let refuse = |cause: &str, way_out: &str| Err(Error::refused(&shard.path, cause, way_out));
    if shard.len() == 0 {
        return Err(reader.damaged("the file is empty"));
    }
    if !shard.starts_with(MAGIC)? {
        return if shard.path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors")) {
            refuse("a safetensors file is only a part of a model", "name the folder that holds it and config.json")
        } else {
            refuse("this is not a GGUF file", "name a GGUF file, or a folder of safetensors with its config.json")
        };
    }
    let _magic: u32 = reader.take()?;
    let version: u32 = reader.take()?;
    match version {
        2 | 3 => Ok(()),
        _ if (1..=3).contains(&version.swap_bytes()) => {
            refuse("this GGUF file is big-endian", "use the little-endian file of this model")
        }
        _ => refuse(
            &format!("this is version {version} of GGUF, and outcore reads versions 2 and 3"),
            "use another file of this model, or convert it again from safetensors",
        ),
    }
}

fn read_entry(shard: &Shard, reader: &mut Reader<'_>) -> Result<Entry, Error> {
    let name: String = reader.take()?;
    let rank: u32 = reader.take()?;
    if rank > MAX_DIMENSIONS {
        return Err(
            reader.damaged(format!("the tensor {name} has {rank} dimensions, and the limit is {MAX_DIMENSIONS}"))
        );
    }
    let mut dimensions = [1; MAX_DIMENSIONS as usize];
    for size in &mut dimensions[..rank as usize] {
        *size = reader.take::<u64>()?.try_into().unwrap_or(usize::MAX);
    }
    let id: u32 = reader.take()?;
    let start: u64 = reader.take()?;
    let integer_bytes = match id {
        I32 if is_index_table(&name) => Some(size_of::<i32>()),
        I64 if name == TOKEN_MAP => Some(size_of::<i64>()),
        _ => None,
    };
    let is_first_mxfp4 = id == FIRST_MXFP4;
    let kind = if is_first_mxfp4 { Some(BlockType::MXFP4) } else { BlockType::from_id(id) };
    let Some(kind) = kind.filter(|kind| kind.is_in_gguf()).or(integer_bytes.map(|_| BlockType::F32)) else {
        let known = OTHER_TYPES.iter().find(|(other, _)| *other == id);
        let kind = known.map_or_else(|| format!("number {id}"), |(_, kind)| kind.to_string());
        let supported = BlockType::ALL.iter().filter(|kind| kind.is_in_gguf()).map(BlockType::to_string);
        let supported = supported.collect::<Vec<_>>().join(", ");
        return Err(Error::refused(
            &shard.path,
            format!("the tensor {name} has the type {kind}, which outcore does not run"),
            format!("use a file of this model whose types are among {supported}, such as its Q8_0"),
        ));
    };
    if !dimensions[0].is_multiple_of(kind.block().0) {
        let cause = format!("{name} has rows of {}, which are not whole {kind} blocks", dimensions[0]);
        // GGUF lets rows of this type have any length.
        return Err(if kind == BlockType::F8_E4M3 { Error::layout(&shard.path, cause) } else { reader.damaged(cause) });
    }
    let widening = integer_bytes.map_or(1, |bytes| (bytes / size_of::<f32>()) as u64);
    match checked_bytes(kind, &dimensions).and_then(|bytes| start.checked_add(bytes.checked_mul(widening)?)) {
        Some(end) => Ok(Entry { name, kind, integer_bytes, is_first_mxfp4, dimensions, bytes: start..end }),
        None => {
            Err(reader
                .damaged(format!("the tensor {name} has an impossible shape or place: {dimensions:?} at {start}")))
        }
    }
}
