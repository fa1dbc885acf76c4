//! Finds the tensors that make up each quantized matrix, and makes one entry of them, under the plain matrix's name.
//!
//! | Written by | Codes | Scales | Others |
//! |---|---|---|---|
//! | GPTQ, AWQ | `qweight` | `scales` | `qzeros`, `g_idx` |
//! | compressed-tensors | `weight_packed`, or `weight` for FP8 | `weight_scale` | `weight_zero_point`, `weight_global_scale` |
//! | transformers' FP8 | `weight` | `weight_scale_inv` | |
//! | ModelOpt | `weight` | `weight_scale` | `weight_scale_2` |
//! | DeepSeek V4 | `weight` | `scale` | |
//! | gpt-oss | `*_blocks` | `*_scales` | |

mod config;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::config::USE_GGUF;
use super::header::{Entry, MAX_EXPERTS, Stored};
use crate::disk::Shard;
use crate::planes::{Dtype, Factor, Order, Planes, Scales};
use crate::source::Source;
use crate::{BlockType, Error, KeyPatterns};
pub(super) use config::Quantization;

/// Scales for activations and for KV, and what the other tensors' shapes tell.
const UNUSED: KeyPatterns = KeyPatterns(
    "*input_scale *.input_scale_ub *.input_global_scale *.input_zero_point *activation_scale *.output_scale *.q_scale
     *.k_scale *.v_scale *.kv_scale *.prob_scale *.weight_shape",
);
const FLOATS: [Dtype; 3] = [Dtype::F32, Dtype::F16, Dtype::BF16];

pub(super) fn join(
    folder: &Path,
    shards: &[Shard],
    quantization: &Quantization,
    stored: &[Stored],
) -> Result<Vec<Entry>, Error> {
    let by_name = stored.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    let mut finder = Finder { folder, quantization, by_name, taken: HashSet::new() };
    let mut entries = Vec::new();
    for codes in stored.iter().filter(|tensor| !FLOATS.contains(&tensor.dtype)) {
        if let Some(entry) = finder.entry(codes)? {
            finder.taken.insert(&codes.name);
            entries.push(entry);
        }
    }
    let is_quantized = !entries.is_empty() || quantization.integer_order.is_some();
    for tensor in stored.iter().filter(|tensor| !finder.taken.contains(tensor.name.as_str())) {
        if !(is_quantized && UNUSED.matches(&tensor.name)) {
            entries.push(tensor.entry(&shards[tensor.at.shard])?);
        }
    }
    Ok(entries)
}

struct Finder<'a> {
    folder: &'a Path,
    quantization: &'a Quantization,
    by_name: HashMap<&'a str, &'a Stored>,
    /// The tensors that are part of an entry.
    taken: HashSet<&'a str>,
}

impl<'a> Finder<'a> {
    fn take(&mut self, name: &str) -> Option<&'a Stored> {
        self.by_name.get(name).copied().inspect(|tensor| _ = self.taken.insert(&tensor.name))
    }

    fn take_needed(&mut self, codes: &Stored, name: &str) -> Result<&'a Stored, Error> {
        self.take(name).ok_or_else(|| Error::layout(self.folder, format!("the tensor {} lacks its {name}", codes.name)))
    }

    fn check(&self, tensor: &Stored, dtypes: &[Dtype], fits: bool) -> Result<(), Error> {
        if fits && dtypes.contains(&tensor.dtype) { Ok(()) } else { Err(self.misfit(tensor)) }
    }

    fn misfit(&self, Stored { name, dtype, shape, .. }: &Stored) -> Error {
        let cause = format!(
            "the tensor {name}, of type {dtype:?} and shape {shape:?}, fits no quantization that outcore reads"
        );
        Error::refused(self.folder, cause, USE_GGUF)
    }

    /// The matrix or stack whose codes a tensor has, if it has any.
    fn entry(&mut self, codes: &Stored) -> Result<Option<Entry>, Error> {
        let weight = codes.name.strip_suffix("_packed").unwrap_or(&codes.name);
        if let Some(module) = codes.name.strip_suffix(".qweight") {
            self.by_columns(codes, module).map(Some)
        } else if let Some(stem) = codes.name.strip_suffix("proj_blocks") {
            // Its shape is [expert, row, block, 16].
            let scales = self.take_needed(codes, &format!("{stem}proj_scales"))?;
            let &[stack, rows, blocks, 16] = &codes.shape[..] else { return Err(self.misfit(codes)) };
            let flat = Stored { name: codes.name.clone(), shape: vec![stack, rows, blocks * 16], ..*codes };
            self.by_rows(&flat, &codes.name, scales).map(Some)
        } else if weight.ends_with(".weight") || weight.ends_with("_proj") {
            let module = weight.strip_suffix(".weight").unwrap_or(weight);
            let names = [format!("{weight}_scale_inv"), format!("{weight}_scale"), format!("{module}.scale")];
            // The shards of a table share one scale.
            let shared = module.rsplit_once(".shard_").map(|(table, _)| format!("{table}.weight_scale"));
            let scales = names.iter().chain(&shared).find_map(|name| self.take(name));
            scales.map(|scales| self.by_rows(codes, weight, scales)).transpose()
        } else {
            Ok(None)
        }
    }

    /// GPTQ's or AWQ's matrix.
    fn by_columns(&mut self, codes: &Stored, module: &str) -> Result<Entry, Error> {
        let (order, rows, columns) = match (self.quantization.integer_order, codes.dtype, &codes.shape[..]) {
            (Some(order @ Order::Gptq { .. }), Dtype::I32, &[words, rows]) => (order, rows, 8 * words),
            (Some(Order::Awq), Dtype::I32, &[columns, words]) => (Order::Awq, 8 * words, columns),
            _ => return Err(self.misfit(codes)),
        };
        let scales = self.take_needed(codes, &format!("{module}.scales"))?;
        let zero_points = self.take_needed(codes, &format!("{module}.qzeros"))?;
        let count = scales.shape.first().copied().unwrap_or(1);
        self.check(scales, &FLOATS, scales.shape == [count, rows])?;
        self.check(zero_points, &[Dtype::I32], zero_points.shape == [count, rows.div_ceil(8)])?;
        let groups = self.take(&format!("{module}.g_idx"));
        groups.map(|groups| self.check(groups, &[Dtype::I32], groups.shape == [columns])).transpose()?;
        if self.quantization.adds_biases() && module.contains(".experts.") {
            // No family that stores its experts apart gives them biases.
            self.take(&format!("{module}.bias"));
        }

        let width = side(columns, count, &self.quantization.scale_columns).ok_or_else(|| self.misfit(scales))?;
        let grid = Scales { at: scales.at, dtype: scales.dtype, rows: 1, columns: width };
        let kind = integer_kind(grid, columns, true);
        let zero_points = Some(zero_points.at);
        let groups = groups.map(|groups| groups.at);
        let planes =
            Planes { kind, rows, columns, order, codes: codes.at, scales: grid, zero_points, factor: None, groups };
        self.check(codes, &[Dtype::I32], is_whole_blocks(&planes))?;
        Ok(Entry {
            name: format!("{module}.weight"),
            kind,
            shape: vec![rows, columns],
            source: Source::Planes([planes].into()),
        })
    }

    /// A matrix or a stack whose codes go by rows. Its entry has the name `weight`.
    fn by_rows(&mut self, codes: &Stored, weight: &str, scales: &Stored) -> Result<Entry, Error> {
        let (stack, rows, items) = match codes.shape[..] {
            [rows, items] => (1, rows, items),
            [stack, rows, items] if stack <= MAX_EXPERTS => (stack, rows, items),
            _ => return Err(self.misfit(codes)),
        };
        let columns = items * if codes.dtype == Dtype::F8_E4M3 { 1 } else { 2 * codes.dtype.bytes() };
        let grid = self
            .grid(scales, &codes.shape[..codes.shape.len() - 2], rows, columns)
            .ok_or_else(|| self.misfit(scales))?;
        let zero_points = self.zero_points(codes, weight)?;
        let kind = match (codes.dtype, scales.dtype) {
            (Dtype::F8_E4M3, Dtype::F32 | Dtype::F16 | Dtype::BF16 | Dtype::F8_E8M0 | Dtype::U8) => BlockType::F8_E4M3,
            (Dtype::U8 | Dtype::I8, Dtype::F8_E4M3) => BlockType::NVFP4,
            (Dtype::U8 | Dtype::I8, Dtype::F8_E8M0 | Dtype::U8) => BlockType::MXFP4,
            (Dtype::I32, Dtype::F32 | Dtype::F16 | Dtype::BF16)
                if self.quantization.integer_order == Some(Order::Rows) =>
            {
                integer_kind(grid, columns, zero_points.is_some())
            }
            _ => return Err(self.misfit(codes)),
        };
        if let Some(zero_points) = zero_points {
            let mut shape = codes.shape[..codes.shape.len() - 2].to_vec();
            shape.extend([rows.div_ceil(8), columns.div_ceil(grid.columns)]);
            self.check(zero_points, &[Dtype::I32], zero_points.shape == shape)?;
        }
        let factor = (kind == BlockType::NVFP4).then(|| self.factor(codes, weight, stack)).transpose()?;

        let planes = |index: usize| Planes {
            kind,
            rows,
            columns,
            order: Order::Rows,
            codes: codes.part(index, stack),
            scales: Scales { at: scales.part(index, stack), ..grid },
            zero_points: zero_points.map(|tensor| tensor.part(index, stack)),
            factor: factor.map(|(tensor, is_divisor)| Factor { at: tensor.part(index, stack), is_divisor }),
            groups: None,
        };
        self.check(scales, &[scales.dtype], is_whole_blocks(&planes(0)))?;
        let shape = [&codes.shape[..codes.shape.len() - 1], &[columns]].concat();
        Ok(Entry { name: weight.into(), kind, shape, source: Source::Planes((0..stack).map(planes).collect()) })
    }

    /// The scales of the first matrix. `outer` has the size of a stack, and is empty for a matrix.
    fn grid(&self, scales: &Stored, outer: &[usize], rows: usize, columns: usize) -> Option<Scales> {
        let is_single = scales.shape.iter().all(|&size| size == 1);
        let (down, across) = match if is_single { &[][..] } else { scales.shape.strip_prefix(outer)? } {
            [] => (1, 1),
            &[down] => (down, 1),
            &[down, across] | &[down, 1, across, 1] => (down, across),
            _ => return None,
        };
        Some(Scales {
            at: scales.at,
            dtype: scales.dtype,
            rows: side(rows, down, &self.quantization.scale_rows)?,
            columns: side(columns, across, &self.quantization.scale_columns)?,
        })
    }

    /// Older files have zero points for symmetric weights too, which are all zero.
    fn zero_points(&mut self, codes: &Stored, weight: &str) -> Result<Option<&'a Stored>, Error> {
        let name = format!("{weight}_zero_point");
        let &Quantization { has_asymmetric, has_symmetric, .. } = self.quantization;
        let may_have = has_asymmetric && codes.dtype == Dtype::I32;
        if may_have && !has_symmetric {
            return self.take_needed(codes, &name).map(Some);
        }
        Ok(self.take(&name).filter(|_| may_have))
    }

    /// NVFP4's tensor with one number, or one for each expert, and whether that is a divisor.
    fn factor(&mut self, codes: &Stored, weight: &str, stack: usize) -> Result<(&'a Stored, bool), Error> {
        let divisor = self.take(&format!("{weight}_global_scale"));
        let tensor = divisor.map_or_else(|| self.take_needed(codes, &format!("{weight}_scale_2")), Ok)?;
        self.check(tensor, &[Dtype::F32], [1, stack].contains(&tensor.items()))?;
        Ok((tensor, divisor.is_some()))
    }
}

/// How many of `length` rows or columns each of `count` scales is for. Only a size from the settings may leave a rest.
fn side(length: usize, count: usize, declared: &[usize]) -> Option<usize> {
    let fitting = declared.iter().copied().find(|&size| length.div_ceil(size) == count);
    fitting.map(|size| size.min(length)).or(length.is_multiple_of(count).then_some(length / count))
}

/// The smallest type that holds 4-bit integers with these scales exactly.
fn integer_kind(scales: Scales, columns: usize, has_zero_points: bool) -> BlockType {
    let spans = |size: usize| scales.columns == columns || scales.columns.is_multiple_of(size);
    match scales.dtype {
        Dtype::F32 => BlockType::INT4_F32,
        _ if spans(128) => BlockType::INT4_G128,
        _ if spans(64) => BlockType::INT4_G64,
        _ if has_zero_points => BlockType::INT4_G32,
        Dtype::F16 => BlockType::Q4_0,
        _ => BlockType::Q4_BF16,
    }
}

/// Whether rows are whole blocks of the type, and scales change only where it lets them.
fn is_whole_blocks(&Planes { kind, columns, scales, .. }: &Planes) -> bool {
    let scales_fit = match kind {
        BlockType::NVFP4 => scales.columns == 16,
        _ => scales.columns == columns || scales.columns.is_multiple_of(kind.span()),
    };
    scales_fit && columns.is_multiple_of(kind.block().0)
}
