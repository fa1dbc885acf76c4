//! Buffers by their ids.

use std::sync::Arc;

use outcore_ops::{Move, Place, SlabView};

use super::Buffer;

/// The slabs that one step, or one list of copies, uses.
pub struct Slabs(pub SlabView<Buffer>);

impl Slabs {
    pub(super) fn get(&self, place: Place) -> &Buffer {
        self.0.get(place.slab)
    }

    pub fn address(&self, place: Place) -> u64 {
        assert!(!self.is_pageable(place), "kernels cannot address {place:?}");
        self.get(place).address + place.offset as u64
    }

    /// Gives null for a place in pageable RAM.
    pub fn address_or_null(&self, place: Place) -> u64 {
        if self.is_pageable(place) { 0 } else { self.address(place) }
    }

    pub fn is_pageable(&self, place: Place) -> bool {
        self.get(place).is_pageable()
    }

    /// Whether a copy engine cannot make a move, since an end of it is in pageable RAM.
    pub fn needs_host(&self, Move { from, to, .. }: &Move) -> bool {
        self.is_pageable(*from) || self.is_pageable(*to)
    }

    pub fn is_in_ram(&self, place: Place) -> bool {
        self.get(place).is_mapped()
    }

    /// Bytes in RAM that nothing is writing.
    pub fn bytes(&self, place: Place, bytes: usize) -> &[u8] {
        // SAFETY: writers keep to ranges that nothing else is using.
        unsafe { &*self.get(place).span(place.offset, bytes) }
    }
}

/// A program's exchange extent, which no [`outcore_ops::SlabIo`] touches.
pub struct Exchange {
    slab: Arc<Buffer>,
    offset: usize,
    bytes: usize,
}

impl Exchange {
    pub fn new(slab: Arc<Buffer>, offset: usize, bytes: usize) -> Self {
        Self { slab, offset, bytes }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: programs that share an extent take turns. A step reads a part of it only after the submission that
        // writes that part, and writes one only before the submission that reads it.
        unsafe { &mut *self.slab.span(self.offset, self.bytes) }
    }
}
