//! Allocates the page pool's next slab of pinned RAM beside the steps. Pinning takes as long as several of them.

use std::sync::Arc;

use outcore_memory::Slab;
use outcore_ops::{Backend, Error};

use crate::runtime::{IoPool, OwnedSlabs, Ticket};

/// The slab is freed with this, unless it has been taken.
pub(super) struct SlabAhead {
    pub slab: Slab,
    allocation: Ticket<Result<OwnedSlabs, Error>>,
}

impl SlabAhead {
    pub fn start(slab: Slab, backend: Arc<dyn Backend>, io_pool: &IoPool) -> Self {
        let allocate = move || {
            let mut owned = OwnedSlabs::new(backend);
            owned.allocate(slab).map(|()| owned)
        };
        Self { slab, allocation: io_pool.spawn(allocate) }
    }

    /// Waits for the slab, if it is the one that is `wanted` and the system has given it.
    pub fn take(self, wanted: Slab) -> Option<OwnedSlabs> {
        (self.slab == wanted).then(|| self.allocation.wait().ok()).flatten()
    }
}
