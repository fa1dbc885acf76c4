//! A back end's allocations by their ids.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::{Placement, Run, SlabId, SlabOwner};

/// One owner's slabs, by their indexes.
type Owned<T> = Arc<Vec<Option<Arc<T>>>>;

const ALLOCATED: &str = "the slab is allocated";

/// The slabs of all that share a back end.
pub struct SlabTable<T>(Mutex<BTreeMap<SlabOwner, Owned<T>>>);

impl<T> Default for SlabTable<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> SlabTable<T> {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<SlabOwner, Owned<T>>> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    pub fn insert(&self, id: SlabId, slab: T) {
        let mut owners = self.lock();
        let slabs = Arc::make_mut(owners.entry(id.owner).or_default());
        let index = id.index as usize;
        slabs.resize(slabs.len().max(index + 1), None);
        assert!(slabs[index].replace(Arc::new(slab)).is_none(), "{id:?} is in use");
    }

    pub fn remove(&self, id: SlabId) {
        let mut owners = self.lock();
        let Some(slabs) = owners.get_mut(&id.owner).map(Arc::make_mut) else { return };
        let removed = slabs.get_mut(id.index as usize).and_then(Option::take);
        if slabs.iter().all(Option::is_none) {
            owners.remove(&id.owner);
        }
        // Freeing a slab may wait for its device, which other owners need not.
        drop(owners);
        drop(removed);
    }

    pub fn get(&self, id: SlabId) -> Arc<T> {
        let slab = self.lock().get(&id.owner).and_then(|slabs| slabs.get(id.index as usize)?.clone());
        slab.expect(ALLOCATED)
    }

    /// The slabs that these owners have now.
    pub fn view(&self, owners: impl IntoIterator<Item = SlabOwner>) -> SlabView<T> {
        let all = self.lock();
        let mut view = SlabView(Vec::new());
        for owner in owners {
            if view.0.iter().all(|(known, _)| *known != owner) {
                view.0.push((owner, all.get(&owner).cloned().unwrap_or_default()));
            }
        }
        view
    }

    /// The slabs that a step can use. Its pages may have another owner than its weights.
    pub fn view_of_step(&self, placement: &Placement, runs: &[Run]) -> SlabView<T> {
        let written =
            |run: &Run| run.pages.get((run.start + run.tokens - 1) / crate::layout::PAGE).and_then(|page| page.place());
        let pages = runs.iter().flat_map(|run| written(run).into_iter().chain(run.state.first().copied()));
        self.view(pages.chain([placement.scratch]).map(|place| place.slab.owner))
    }
}

/// Some owners' slabs, which it keeps alive. It takes no lock to read.
pub struct SlabView<T>(Vec<(SlabOwner, Owned<T>)>);

impl<T> SlabView<T> {
    pub fn get(&self, id: SlabId) -> &T {
        let (_, slabs) = self.0.iter().find(|(owner, _)| *owner == id.owner).expect("the view has the slab's owner");
        slabs[id.index as usize].as_ref().expect(ALLOCATED)
    }
}
