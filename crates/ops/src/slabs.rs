//! A back end's allocations by their ids.

use std::sync::Arc;

use crate::SlabId;

/// Clones share the slabs that there are, and keep them alive.
pub struct SlabTable<T>(Vec<Option<Arc<T>>>);

impl<T> Default for SlabTable<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Clone for SlabTable<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> SlabTable<T> {
    pub fn insert(&mut self, id: SlabId, slab: T) {
        let index = id.0 as usize;
        self.0.resize(self.0.len().max(index + 1), None);
        assert!(self.0[index].replace(Arc::new(slab)).is_none(), "{id:?} is in use");
    }

    pub fn remove(&mut self, id: SlabId) {
        self.0.get_mut(id.0 as usize).and_then(Option::take);
    }

    pub fn get(&self, id: SlabId) -> &T {
        self.0[id.0 as usize].as_ref().expect("the slab is allocated")
    }

    /// Makes the `chosen` slabs those of an `owner`, or without one gives them back.
    pub fn borrow(&mut self, owner: Option<&Self>, chosen: fn(SlabId) -> bool) {
        let theirs = owner.map_or(&[][..], |owner| &owner.0);
        self.0.resize(self.0.len().max(theirs.len()), None);
        for (index, own) in self.0.iter_mut().enumerate().filter(|&(index, _)| chosen(SlabId(index as u32))) {
            *own = theirs.get(index).cloned().flatten();
        }
    }
}
