//! Cuts the weights in VRAM into *blocks*, and says which of them make way for KV.
//!
//! A model's *home* is what VRAM holds of its weights while the context is short. A longer context takes whole blocks
//! of that, in a fixed order: experts first, and then dense rows. All other blocks keep their slabs and their contents,
//! so one layout becomes another by moving only the blocks that change hands.

use crate::Bytes;
use crate::footprint::Footprint;
use crate::rows::{Pieces, Span};

/// Weights are cut into at least about so many blocks, of at most this size.
const LEAST_BLOCKS: usize = 16;
const MAX_BLOCK: Bytes = Bytes::mib(128);
/// A product is small if the large ones are this many times its size.
const SMALL_PRODUCT: usize = 2;
/// Drivers round a large allocation up to a multiple of this.
const DRIVER_PAGE: usize = 2 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Home {
    /// How many pieces of each product are in VRAM: always, and while decoding, when the prefill workspace holds more.
    pub rows: Vec<usize>,
    pub decode_rows: Vec<usize>,
    /// The slots of each class outside the prefill workspace.
    pub experts: Vec<usize>,
}

pub(crate) struct RowBlock {
    /// Each span, with the index of its product.
    pub spans: Vec<(usize, Span)>,
    pub bytes: usize,
    has_small_products: bool,
    /// Whether the block is in RAM.
    pub is_ceded: bool,
}

/// One class's blocks, as their counts of slots.
pub(crate) struct ExpertBlocks {
    pub held: Vec<usize>,
    /// In the order in which they were given up.
    pub ceded: Vec<usize>,
}

impl ExpertBlocks {
    pub fn slots(&self) -> usize {
        self.held.iter().sum()
    }
}

pub(crate) struct Blocks {
    pub rows: Vec<RowBlock>,
    /// For each class.
    pub experts: Vec<ExpertBlocks>,
}

/// `count` things, as so many `at_once` and then the rest.
pub(crate) fn portions(count: usize, at_once: usize) -> impl Iterator<Item = usize> {
    (0..count).step_by(at_once).map(move |first| at_once.min(count - first))
}

/// The slots in a full block: of the counts near the most that fit, the one that a driver rounds up least.
fn slots_in_block(expert_bytes: usize, block_bytes: usize) -> usize {
    let most = (block_bytes / expert_bytes).max(1);
    let waste = |slots: &usize| (slots * expert_bytes).next_multiple_of(DRIVER_PAGE) - slots * expert_bytes;
    (most - most / 4..=most).rev().min_by_key(waste).unwrap_or(most)
}

impl Blocks {
    /// All of a home's blocks, none of them ceded.
    pub fn of(footprint: &Footprint, home: &Home, slab_limit: usize) -> Self {
        let fair = (footprint.matrix_bytes() / LEAST_BLOCKS).next_power_of_two().min(MAX_BLOCK.as_usize());
        let block_bytes = fair.max(footprint.longest_piece()).min(slab_limit);

        // A product in RAM costs a hand-over however small it is, so small ones have blocks of their own, which go last.
        let mut sizes: Vec<usize> = footprint.products.iter().map(Pieces::total).collect();
        sizes.sort_unstable();
        let small_bytes = sizes.get(sizes.len() * 3 / 4).map_or(0, |large| large / SMALL_PRODUCT);
        let mut rows = Vec::new();
        for has_small_products in [false, true] {
            let empty = || RowBlock { spans: Vec::new(), bytes: 0, has_small_products, is_ceded: false };
            rows.push(empty());
            let products = footprint.products.iter().zip(&home.rows).enumerate();
            for (index, (product, &end)) in
                products.filter(|(_, (it, _))| (it.total() < small_bytes) == has_small_products)
            {
                let mut next = 0;
                while next < end {
                    let block = rows.last_mut().expect("there is a block");
                    match product.span(next..end, block_bytes - block.bytes) {
                        Some(span) => {
                            next = span.pieces.end;
                            block.bytes += span.bytes;
                            block.spans.push((index, span));
                        }
                        None => rows.push(empty()),
                    }
                }
            }
        }
        rows.retain(|block| block.bytes > 0);

        let experts = footprint.classes.iter().zip(&home.experts).map(|(class, &slots)| ExpertBlocks {
            held: portions(slots, slots_in_block(class.bytes, block_bytes)).collect(),
            ceded: Vec::new(),
        });
        Self { rows, experts: experts.collect() }
    }

    /// Gives up blocks until the rest fit in `room`.
    pub fn cede(&mut self, footprint: &Footprint, room: usize) {
        let mut excess = self.held_bytes(footprint).saturating_sub(room);
        // The class with the largest share of its experts in VRAM goes first.
        while excess > 0 {
            let classes = self.experts.iter_mut().zip(&footprint.classes);
            let fullest = classes.max_by_key(|(blocks, class)| ((blocks.slots() as u64) << 32) / class.members as u64);
            let Some((blocks, class)) = fullest else { break };
            let Some(slots) = blocks.held.pop() else { break };
            blocks.ceded.push(slots);
            excess = excess.saturating_sub(slots * class.bytes);
        }
        for index in self.ceding_order() {
            self.rows[index].is_ceded = excess > 0;
            excess = excess.saturating_sub(self.rows[index].bytes);
        }
    }

    /// Dense blocks go from all over the model, so that prefill has work between those that it streams.
    pub fn ceding_order(&self) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.rows.len());
        order.sort_by_key(|&index| (self.rows[index].has_small_products, index.reverse_bits()));
        order
    }

    /// The slots of each class that VRAM holds.
    pub fn expert_slots(&self) -> Vec<usize> {
        self.experts.iter().map(ExpertBlocks::slots).collect()
    }

    pub fn ceded_row_bytes(&self) -> usize {
        self.rows.iter().filter(|block| block.is_ceded).map(|block| block.bytes).sum()
    }

    pub fn held_bytes(&self, footprint: &Footprint) -> usize {
        let rows: usize = self.rows.iter().map(|block| block.bytes).sum();
        rows - self.ceded_row_bytes() + footprint.bytes_of_experts(&self.expert_slots())
    }
}
