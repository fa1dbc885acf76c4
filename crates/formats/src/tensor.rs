//! A named tensor, and views of it.

use std::ops::Range;
use std::sync::Arc;

use crate::selection::Selection;
use crate::source::Source;
use crate::{BlockType, KeyPatterns};

/// A stack of matrices. A vector is one row.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    pub kind: BlockType,
    /// Values in a row: the inputs of a matrix.
    pub columns: usize,
    /// Rows in one matrix of the stack: its outputs.
    pub rows: usize,
    /// The number of experts, or 1.
    pub stack: usize,
    pub(crate) source: Source,
}

impl Tensor {
    /// A matrix that no file holds. Any model's reader can read it.
    pub fn of_floats(name: String, columns: usize, values: &[f32]) -> Self {
        let source = Source::Computed(values.iter().flat_map(|value| value.to_le_bytes()).collect());
        Self { name, kind: BlockType::F32, columns, rows: values.len() / columns, stack: 1, source }
    }

    /// The same tensor under another name.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The bytes of one row.
    pub fn row_bytes(&self) -> usize {
        self.kind.bytes(self.columns)
    }

    /// The bytes of all rows of the whole stack.
    pub fn bytes(&self) -> usize {
        self.row_bytes() * self.rows * self.stack
    }

    /// A view, under the same name, of the rows of each matrix whose index modulo `period` is in `part`.
    ///
    /// # Panics
    /// If `part` is empty or passes `period`.
    pub fn rows_of(&self, period: usize, part: Range<usize>) -> Tensor {
        assert!(!part.is_empty() && part.end <= period, "{part:?} is no part of {period} rows of {}", self.name);
        self.with_rows(Selection::Part { period, part })
    }

    /// A view, under the same name, of a `part` of each row. It is of F32 if that parts values which share a scale.
    ///
    /// # Panics
    /// If `part` is empty or passes the row's end.
    pub fn columns_of(&self, part: Range<usize>) -> Tensor {
        assert!(!part.is_empty() && part.end <= self.columns, "{part:?} is no part of a row of {}", self.name);
        self.with_columns(Selection::Part { period: self.columns, part })
    }

    /// A view, under the same name, that has all rows of a matrix `count` times over.
    pub fn repeated(&self, count: usize) -> Tensor {
        let copies = (0..count).map(|copy| (copy * self.rows, self.clone()));
        Self { rows: count * self.rows, source: Source::Joined(copies.collect()), ..self.clone() }
    }

    /// A view of two matrices with as many rows, side by side. It is of F32 unless their blocks can be joined.
    pub(crate) fn beside(&self, right: &Self) -> Self {
        if self.kind != right.kind || self.kind == BlockType::NVFP4 || !self.columns.is_multiple_of(self.kind.span()) {
            return self.mapped(|value| value).beside(&right.mapped(|value| value));
        }
        let source = Source::Beside(Arc::new([self.clone(), right.clone()]));
        Self { columns: self.columns + right.columns, source, ..self.clone() }
    }

    pub(crate) fn with_rows(&self, selection: Selection) -> Self {
        Self { rows: selection.len(self.rows), ..self.view(|whole| Source::Rows(whole, selection)) }
    }

    /// The view is of F32 if it parts values that share a scale.
    pub(crate) fn with_columns(&self, selection: Selection) -> Self {
        let columns = selection.len(self.columns);
        let keeps_spans = |(column, from): (usize, Range<usize>)| {
            [column, from.start].iter().all(|start| start.is_multiple_of(self.kind.span()))
                && from.end.is_multiple_of(self.kind.block().0)
        };
        if self.kind.is_quantized() && !selection.runs(0..columns).all(keeps_spans) {
            return self.mapped(|value| value).with_columns(selection);
        }
        Self { columns, ..self.view(|whole| Source::Columns(whole, selection)) }
    }

    /// A view of a matrix as a stack of `count`, which must divide its rows.
    pub(crate) fn stacked(&self, count: usize) -> Self {
        Self { rows: self.rows / count, stack: count, ..self.view(Source::Reshaped) }
    }

    /// The transpose of quantized values is of F32.
    pub(crate) fn transposed(&self) -> Self {
        if self.kind.is_quantized() {
            return self.mapped(|value| value).transposed();
        }
        Self { rows: self.columns, columns: self.rows, ..self.view(Source::Transposed) }
    }

    pub(crate) fn mapped(&self, function: fn(f32) -> f32) -> Self {
        Self { kind: BlockType::F32, ..self.view(|whole| Source::Mapped(whole, function)) }
    }

    fn view(&self, source: impl FnOnce(Arc<Self>) -> Source) -> Self {
        Self { source: source(Arc::new(self.clone())), ..self.clone() }
    }

    /// Whether GGUF keeps this tensor as F32 in a file of any type. Such tensors are small and sensitive, and
    /// llama.cpp has no kernels for some of them in other types.
    pub(crate) fn needs_full_precision(&self) -> bool {
        const NAMES: KeyPatterns = KeyPatterns(
            "*.bias *.ffn_gate_inp.weight *.ssm_conv1d* *.ssm_a *.ssm_d *.ssm_norm.weight *_fn.weight *_ape.weight
             *.indexer.proj.weight",
        );
        self.rows * self.stack == 1 || NAMES.matches(&self.name) || is_index_table(&self.name)
    }
}

/// A drafter's table of its tokens' ids in the target's vocabulary. GGUF stores it as I64, and the view has F32.
pub(crate) const TOKEN_MAP: &str = "d2t";

/// Whether GGUF stores the tensor of this name as I32. The view has its numbers as F32, which holds them exactly.
pub(crate) fn is_index_table(name: &str) -> bool {
    name.ends_with(".ffn_gate_tid2eid.weight")
}

/// Cuts `rows` at the multiples of `size`, and gives each piece with the number of its group.
pub(crate) fn split(rows: Range<usize>, size: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (rows.start / size..rows.end.div_ceil(size))
        .map(move |group| (group, rows.start.max(group * size)..rows.end.min((group + 1) * size)))
}

/// The bytes in GGUF of a tensor with these dimensions, unless it is empty or they overflow.
pub(crate) fn checked_bytes(kind: BlockType, dimensions: &[usize]) -> Option<u64> {
    let values = dimensions.iter().try_fold(1_usize, |product, &size| product.checked_mul(size))?;
    let (block_values, block_bytes) = kind.block();
    let blocks = Some(values / block_values).filter(|&blocks| blocks > 0)?;
    Some((blocks.checked_mul(block_bytes)? - blocks * kind.factor_bytes()) as u64)
}
