//! A quantized matrix as safetensors hold it, with its codes, its scales and its zero points in tensors of their own.
//! Reading its rows joins these into blocks.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::cast;
use half::f16;

use crate::disk::Shard;
use crate::source::FileOffset;
use crate::{BlockType, Error};

/// The nibbles in a word of 32 bits.
const PER_WORD: usize = 8;
/// To skip up to so many bytes, reading them is quicker than a second read.
const SHORT_GAP_BYTES: usize = 8 << 10;
const READ_BYTES: usize = 1 << 20;

/// The type of a stored tensor's items.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(non_camel_case_types)] // safetensors' own names
pub(crate) enum Dtype {
    F32,
    F16,
    BF16,
    F8_E4M3,
    F8_E8M0,
    U8,
    I8,
    I32,
    I64,
}

impl Dtype {
    pub fn named(name: &str) -> Option<Self> {
        use Dtype::*;
        let names = ["F32", "F16", "BF16", "F8_E4M3", "F8_E8M0", "U8", "I8", "I32", "I64"];
        let all = [F32, F16, BF16, F8_E4M3, F8_E8M0, U8, I8, I32, I64];
        names.iter().position(|&known| known == name).map(|index| all[index])
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::F8_E4M3 | Self::F8_E8M0 | Self::U8 | Self::I8 => 1,
        }
    }
}

/// How codes and zero points are arranged. The first of the nibbles in a word is its lowest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Order {
    /// Codes and scales go by rows. A word of zero points is for eight rows.
    Rows,
    /// All planes go by columns. A word of codes is for eight columns. Version 1 stores each zero point less one.
    Gptq { is_version_1: bool },
    /// All planes go by columns. A word of codes is for eight rows, and has the even ones first, as a word of zero
    /// points does.
    Awq,
}

/// One scale for each rectangle of so many rows and columns. Those at the edges may be cut short.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scales {
    pub at: FileOffset,
    pub dtype: Dtype,
    pub rows: usize,
    pub columns: usize,
}

/// NVFP4's F32 for the whole matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Factor {
    pub at: FileOffset,
    pub is_divisor: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Planes {
    pub kind: BlockType,
    pub rows: usize,
    pub columns: usize,
    pub order: Order,
    pub codes: FileOffset,
    pub scales: Scales,
    /// Without these, nibbles are too large by 8.
    pub zero_points: Option<FileOffset>,
    pub factor: Option<Factor>,
    /// GPTQ's index of each column's group.
    pub groups: Option<FileOffset>,
}

impl Planes {
    pub fn read(&self, shards: &[Shard], rows: Range<usize>, out: &mut [u8]) -> Result<(), Error> {
        self.check_groups(shards)?;
        let mut codes = self.codes(shards, &rows)?;
        let mut scales = self.scales(shards, &rows)?;
        let mut zero_points = self.zero_points.map(|at| self.zero_points(shards, at, &rows)).transpose()?;
        let factor = self.factor(shards)?.to_le_bytes();

        let sharing = self.scales.columns.div_ceil(self.kind.block().0);
        for (row, out) in rows.zip(out.chunks_exact_mut(self.kind.bytes(self.columns))) {
            let blocks = Blocks { codes: codes.row(row), sharing, out };
            let scales = scales.row(row / self.scales.rows);
            match self.kind {
                BlockType::MXFP4 => blocks.fill(scales.as_chunks::<1>().0.iter().copied(), side_by_side::<16>),
                BlockType::Q4_0 | BlockType::Q4_BF16 => {
                    blocks.fill(scales.as_chunks::<2>().0.iter().copied(), side_by_side::<16>);
                }
                BlockType::NVFP4 => {
                    let heads = scales.as_chunks().0.iter().map(|&scales| cast::<_, [u8; 8]>([factor, scales]));
                    blocks.fill(heads, |codes: [u8; 32]| cast(cast::<_, [[u8; 8]; 4]>(codes).map(side_by_side)));
                }
                BlockType::F8_E4M3 => blocks.fill(self.floats(scales), |codes: [u8; 32]| codes),
                _ => {
                    let words = zero_points.as_mut().map(|window| window.row(row / PER_WORD).as_chunks().0);
                    let heads = self.floats(scales).enumerate().map(|(group, [a, b, c, d])| {
                        [a, b, c, d, words.map_or(8, |words| self.zero_point(words[group], row))]
                    });
                    blocks.fill(heads, side_by_side::<16>);
                }
            }
        }
        Ok(())
    }

    /// Stored scales as the bytes of F32s.
    fn floats(&self, scales: &[u8]) -> impl Iterator<Item = [u8; 4]> {
        let dtype = self.scales.dtype;
        scales.chunks_exact(dtype.bytes()).map(move |stored| match *stored {
            [low, high] if dtype == Dtype::F16 => f16::from_le_bytes([low, high]).to_f32().to_le_bytes(),
            [low, high] => [0, 0, low, high],
            [0xff] => f32::NAN.to_le_bytes(),
            [exponent] => libm::scalbnf(1.0, i32::from(exponent) - 127).to_le_bytes(),
            _ => from_fn(|i| stored[i]),
        })
    }

    /// Words of the rows' neighbouring codes.
    fn codes(&self, shards: &[Shard], rows: &Range<usize>) -> Result<Window, Error> {
        let words = self.columns / if self.kind == BlockType::F8_E4M3 { 4 } else { PER_WORD };
        let plane = |rows, columns| Plane { at: self.codes, rows, columns, item_bytes: 4, order: self.order };
        if self.order != Order::Awq {
            return plane(self.rows, words).read(shards, rows.clone());
        }
        let mut window = plane(self.rows / PER_WORD, self.columns).read(shards, in_words(rows))?;
        awq_to_gptq(&mut window.bytes, window.line_bytes);
        Ok(Window { line_bytes: window.line_bytes * PER_WORD, first_row: window.first_row * PER_WORD, ..window })
    }

    fn scales(&self, shards: &[Shard], rows: &Range<usize>) -> Result<Window, Error> {
        let Scales { at, dtype, rows: height, columns: width } = self.scales;
        let columns = self.columns.div_ceil(width);
        let plane =
            Plane { at, rows: self.rows.div_ceil(height), columns, item_bytes: dtype.bytes(), order: self.order };
        plane.read(shards, rows.start / height..rows.end.div_ceil(height))
    }

    fn zero_points(&self, shards: &[Shard], at: FileOffset, rows: &Range<usize>) -> Result<Window, Error> {
        let columns = self.columns.div_ceil(self.scales.columns);
        let plane = Plane { at, rows: self.rows.div_ceil(PER_WORD), columns, item_bytes: 4, order: self.order };
        plane.read(shards, in_words(rows))
    }

    fn zero_point(&self, word: [u8; 4], row: usize) -> u8 {
        let place = if self.order == Order::Awq { awq_place(row % PER_WORD) } else { row % PER_WORD };
        let stored = (u32::from_le_bytes(word) >> (4 * place)) as u8 & 15;
        (stored + u8::from(self.order == Order::Gptq { is_version_1: true })) & 15
    }

    fn factor(&self, shards: &[Shard]) -> Result<f32, Error> {
        let Some(Factor { at, is_divisor }) = self.factor else { return Ok(1.0) };
        let mut bytes = [0; 4];
        at.read(shards, 0, &mut bytes)?;
        let stored = f32::from_le_bytes(bytes);
        Ok(if is_divisor { stored.recip() } else { stored })
    }

    /// Act-order has been refused by the settings. This is for a file whose settings do not tell.
    fn check_groups(&self, shards: &[Shard]) -> Result<(), Error> {
        let Some(at) = self.groups else { return Ok(()) };
        let groups = at.read_integers(shards, 4, 0..self.columns)?;
        if groups.chunks(self.scales.columns).zip(0..).all(|(groups, index)| groups.iter().all(|&group| group == index))
        {
            return Ok(());
        }
        let cause = "a g_idx tensor has its groups out of order (act-order), which outcore does not read";
        Err(Error::refused(&shards[at.shard].path, cause, "use a file of this model that was made without desc_act"))
    }
}

/// A stored matrix of items. Its *lines* are its rows, or its columns if the order goes by those.
struct Plane {
    at: FileOffset,
    rows: usize,
    columns: usize,
    item_bytes: usize,
    order: Order,
}

/// Some rows of a plane, in the plane's own order.
struct Window {
    bytes: Vec<u8>,
    first_row: usize,
    line_bytes: usize,
    item_bytes: usize,
    by_columns: bool,
    /// The last row that was asked for, if the plane goes by columns.
    gathered: Vec<u8>,
}

impl Plane {
    fn read(&self, shards: &[Shard], rows: Range<usize>) -> Result<Window, Error> {
        let &Self { at, item_bytes, .. } = self;
        let by_columns = self.order != Order::Rows;
        let line_bytes = item_bytes * if by_columns { rows.len() } else { self.columns };
        let mut bytes = vec![0; rows.len() * self.columns * item_bytes];
        if by_columns && rows.len() < self.rows {
            read_strided(at.after(rows.start * item_bytes), shards, self.rows * item_bytes, line_bytes, &mut bytes)?;
        } else {
            at.read(shards, rows.start * self.columns * item_bytes, &mut bytes)?;
        }
        Ok(Window { bytes, first_row: rows.start, line_bytes, item_bytes, by_columns, gathered: Vec::new() })
    }
}

impl Window {
    fn row(&mut self, row: usize) -> &[u8] {
        let row = row - self.first_row;
        if !self.by_columns {
            return &self.bytes[row * self.line_bytes..][..self.line_bytes];
        }
        self.gathered.resize(self.bytes.len() / self.line_bytes * self.item_bytes, 0);
        // GPTQ and AWQ have no items of other sizes.
        if self.item_bytes == 2 {
            self.gather::<2>(row)
        } else {
            self.gather::<4>(row)
        }
        &self.gathered
    }

    fn gather<const BYTES: usize>(&mut self, row: usize) {
        let lines = self.bytes.as_chunks::<BYTES>().0.chunks_exact(self.line_bytes / BYTES);
        self.gathered.as_chunks_mut().0.iter_mut().zip(lines).for_each(|(out, line)| *out = line[row]);
    }
}

/// The blocks of one row.
struct Blocks<'a> {
    codes: &'a [u8],
    /// How many have the same head, which is what comes before their codes.
    sharing: usize,
    out: &'a mut [u8],
}

impl Blocks<'_> {
    fn fill<const HEAD: usize, const CODES: usize>(
        self,
        heads: impl Iterator<Item = [u8; HEAD]>,
        arrange: impl Fn([u8; CODES]) -> [u8; CODES],
    ) {
        let mut blocks = self.out.chunks_exact_mut(HEAD + CODES).zip(self.codes.as_chunks().0);
        for head in heads {
            for (out, &codes) in blocks.by_ref().take(self.sharing) {
                let (start, rest) = out.split_at_mut(HEAD);
                start.copy_from_slice(&head);
                rest[..CODES].copy_from_slice(&arrange(codes));
            }
        }
    }
}

/// Fills `out` with runs of `run_bytes`, whose starts are `stride` apart.
fn read_strided(
    at: FileOffset,
    shards: &[Shard],
    stride: usize,
    run_bytes: usize,
    out: &mut [u8],
) -> Result<(), Error> {
    let shard = &shards[at.shard];
    let together = if stride - run_bytes <= SHORT_GAP_BYTES { (READ_BYTES / stride).max(1) } else { 1 };
    let mut span = Vec::new();
    let read = || -> std::io::Result<()> {
        for (index, out) in out.chunks_mut(together * run_bytes).enumerate() {
            span.resize((out.len() / run_bytes - 1) * stride + run_bytes, 0);
            shard.read_unwatched(at.after(index * together * stride).offset, &mut span)?;
            for (out, stored) in out.chunks_exact_mut(run_bytes).zip(span.chunks(stride)) {
                out.copy_from_slice(&stored[..run_bytes]);
            }
        }
        Ok(())
    };
    shard.watched(read)?.map_err(Error::read(&shard.path))
}

/// The words that hold a nibble for each of these rows.
fn in_words(rows: &Range<usize>) -> Range<usize> {
    rows.start / PER_WORD..rows.end.div_ceil(PER_WORD)
}

/// Which nibble of its word AWQ gives to one of eight rows.
fn awq_place(row: usize) -> usize {
    row / 2 + row % 2 * 4
}

/// Turns each eight lines, whose words are for eight rows, into one line, whose words are for eight columns.
fn awq_to_gptq(bytes: &mut [u8], line_bytes: usize) {
    let line_words = line_bytes / 4;
    let mut stored = Vec::new();
    for lines in bytes.as_chunks_mut::<4>().0.chunks_exact_mut(PER_WORD * line_words) {
        lines.clone_into(&mut stored);
        for (index, out) in lines.as_chunks_mut::<PER_WORD>().0.iter_mut().enumerate() {
            let rows = transposed_nibbles(from_fn(|line| u32::from_le_bytes(stored[line * line_words + index])));
            *out = from_fn(|row| rows[awq_place(row)].to_le_bytes());
        }
    }
}

#[inline]
fn transposed_nibbles(mut words: [u32; PER_WORD]) -> [u32; PER_WORD] {
    for (distance, mask) in [(1, 0x0f0f_0f0f), (2, 0x00ff_00ff), (4, 0x0000_ffff)] {
        for first in (0..PER_WORD).filter(|first| first & distance == 0) {
            let differing = (words[first] >> (4 * distance) ^ words[first + distance]) & mask;
            words[first] ^= differing << (4 * distance);
            words[first + distance] ^= differing;
        }
    }
    words
}

/// From neighbouring codes in each byte to GGUF's order, where a byte has a code of each half.
#[inline]
pub(crate) fn side_by_side<const BYTES: usize>(codes: [u8; BYTES]) -> [u8; BYTES] {
    let mut out = [0; BYTES];
    let (first, second) = codes.split_at(BYTES / 2);
    for ((pair, low), high) in out.as_chunks_mut().0.iter_mut().zip(first).zip(second) {
        *pair = [low & 0x0f | high << 4, low >> 4 | high & 0xf0];
    }
    out
}
