//! The words that `tables.glsl` looks values up in. All types' are in one buffer.

use std::ops::Range;

use outcore_formats::{BlockType, Codebook, Grid, e4m3_units};

pub fn all_words() -> Vec<u32> {
    BlockType::ALL.into_iter().flat_map(words).collect()
}

/// Where a type's words are among all. It is empty for a type that needs none.
pub(super) fn place(kind: BlockType) -> Range<usize> {
    let start = BlockType::ALL.into_iter().take_while(|&other| other != kind).map(count).sum();
    start..start + count(kind)
}

fn count(kind: BlockType) -> usize {
    match (kind, Codebook::of(kind)) {
        (BlockType::F8_E4M3, _) => 256,
        // These levels are computed.
        (BlockType::MXFP4 | BlockType::NVFP4, _) | (_, None) => 0,
        (_, Some(Codebook { levels, grid: None })) => levels.len(),
        (BlockType::IQ1_S | BlockType::IQ1_M, Some(Codebook { grid: Some(grid), .. })) => grid.entries.len(),
        (_, Some(Codebook { grid: Some(grid), .. })) => grid.entries.len() * grid.width / 4,
    }
}

fn words(kind: BlockType) -> impl Iterator<Item = u32> {
    (0..count(kind)).map(move |word| {
        if kind == BlockType::F8_E4M3 {
            // Its three lower bytes are then signed digits.
            return (e4m3_units(word as u8) + 0x8080) as u32 ^ 0x8080;
        }
        let Codebook { levels, grid } = Codebook::of(kind).expect("a type with words has codes");
        match (kind, grid) {
            (_, None) => u32::from(levels[word] as u8),
            // As bytes, this grid would take half of the shared memory.
            (BlockType::IQ1_S | BlockType::IQ1_M, Some(grid)) => grid.entries[word],
            (_, Some(Grid { entries, width, .. })) => u32::from_le_bytes(std::array::from_fn(|byte| {
                let value = 4 * word + byte;
                levels[(entries[value / width] >> Grid::shift(value % width) & 7) as usize] as u8
            })),
        }
    })
}
