//! What a GPU API must do for the residency.

use std::time::Duration;

use outcore_system::Bytes;

use crate::{Result, Usage};

/// Snapshots are copied, checked and stored in pieces of this size.
pub const PIECE: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Vram,
    Ram,
}

impl Tier {
    /// The field of `usage` that counts this tier's blocks.
    pub(crate) fn count_in(self, usage: &mut Usage) -> &mut Bytes {
        match self {
            Self::Vram => &mut usage.vram,
            Self::Ram => &mut usage.ram,
        }
    }
}

/// What a driver can do with memory. Each ability includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ability {
    /// Memory is chosen when it is allocated, and stays. There are no chunks.
    Places,
    /// Chunks can be replaced, but only by VRAM.
    Sleeps,
    /// RAM can stand behind a chunk too.
    Moves,
}

/// Physical memory for one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub handle: u64,
    /// What else the driver needs in order to copy it.
    pub window: u64,
    pub size: Bytes,
    pub tier: Tier,
}

/// A range of an allocation, as the program reaches it: a buffer, or a range of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub target: u64,
    pub offset: Bytes,
    pub size: Bytes,
    /// Who may use it, in the driver's own terms.
    pub access: u64,
}

/// The part of a view that one block stands behind.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    pub view: View,
    pub in_view: Bytes,
    pub block: Block,
    pub in_block: Bytes,
    pub size: Bytes,
}

/// A copy of some bytes from one block to another.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub from: Block,
    pub source_offset: Bytes,
    pub to: Block,
    pub target_offset: Bytes,
    pub size: Bytes,
}

impl Transfer {
    pub fn whole(from: Block, to: Block) -> Self {
        Self { from, source_offset: Bytes::ZERO, to, target_offset: Bytes::ZERO, size: from.size }
    }
}

pub trait Driver: Send + Sync {
    fn ability(&self) -> Ability;

    /// Whether several blocks may stand behind one view. If not, each allocation is a single chunk.
    fn takes_chunks(&self) -> bool {
        true
    }

    /// What the card could still give, whoever holds the rest.
    fn free_vram(&self) -> Result<Bytes>;

    /// Waits for all work that the program has given the card, or fails with `Busy`. It fails with `UnseenUser` if
    /// something may reach the card's memory without passing the gate.
    fn drain(&self, patience: Duration) -> Result<()>;

    /// The `recipe` is the allocation's, in the driver's own terms. A full tier is `NoRoom`.
    fn create(&self, size: Bytes, tier: Tier, recipe: u64) -> Result<Block>;

    fn destroy(&self, block: Block);

    /// A failure may leave some of the bindings bound.
    fn bind(&self, bindings: &[Binding]) -> Result<()>;

    /// Some of the bindings may not be bound.
    fn unbind(&self, bindings: &[Binding]);

    /// Makes a copier for the calling thread.
    fn copier(&self) -> Result<Box<dyn Copier + '_>>;
}

/// Copies for one thread. Each copy is done when its call returns.
pub trait Copier {
    fn copy(&mut self, transfer: Transfer) -> Result<()>;

    /// Shows `each` the block's pieces, in order.
    fn read(&mut self, block: Block, each: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>;

    /// Has `each` fill the block's pieces, in order.
    fn write(&mut self, block: Block, each: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()>;
}

impl Block {
    /// The offset and the length of each piece.
    pub fn pieces(self) -> impl Iterator<Item = (usize, usize)> {
        let size = self.size.as_usize();
        (0..size).step_by(PIECE).map(move |offset| (offset, PIECE.min(size - offset)))
    }
}
