//! Slabs that are freed with their holder.

use std::sync::Arc;

use outcore_memory::{Bytes, Slab};
use outcore_ops::{Backend, Error};

pub(crate) struct OwnedSlabs {
    backend: Arc<dyn Backend>,
    allocated: Vec<Slab>,
}

impl OwnedSlabs {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, allocated: Vec::new() }
    }

    pub fn allocate(&mut self, slab: Slab) -> Result<(), Error> {
        self.backend.allocate(slab.id, slab.memory, slab.bytes)?;
        self.allocated.push(slab);
        Ok(())
    }

    /// Takes over another's slabs, which are of the same back end.
    pub fn merge(&mut self, mut other: Self) {
        self.allocated.append(&mut other.allocated);
    }

    pub fn release(&mut self, mut chosen: impl FnMut(&Slab) -> bool) {
        self.allocated.extract_if(.., |slab| chosen(slab)).for_each(|slab| self.backend.release(slab.id));
    }

    /// In the order of their allocation.
    pub fn list(&self, chosen: impl Fn(&Slab) -> bool) -> Vec<Slab> {
        self.allocated.iter().copied().filter(chosen).collect()
    }

    pub fn bytes(&self, chosen: impl Fn(&Slab) -> bool) -> Bytes {
        self.allocated.iter().filter(|slab| chosen(slab)).map(|slab| Bytes::of(slab.bytes)).sum()
    }
}

impl Drop for OwnedSlabs {
    fn drop(&mut self) {
        self.release(|_| true);
    }
}
