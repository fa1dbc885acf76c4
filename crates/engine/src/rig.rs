//! What tests put in place of parts of the machine.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use outcore_memory::{Bytes, Rates};
use outcore_ops::Error;
use outcore_ops::tamper::Tamper;
use outcore_vulkan::Features;

/// For tests: see [`crate::Setup::rigged`].
#[doc(hidden)]
#[derive(Clone, Default)]
pub struct Rig {
    /// Rates to plan with, in place of measured ones.
    pub rates: Option<Rates>,
    /// These two take most of a tiny model's time: the self-check, and a benchmark's untimed chunks.
    pub skip_self_check: bool,
    pub skip_rehearsal: bool,
    /// Compiles ahead, checks a model's own pipelines and keeps them on a software driver too.
    pub warms_software: bool,
    /// Is wrapped round the model's back end for its load and its steps.
    pub tamper: Option<Arc<dyn Tamper>>,
    /// The same for the back ends of its other cards.
    pub tamper_other_cards: Option<Arc<dyn Tamper>>,
    /// The same for its draft model's.
    pub tamper_drafter: Option<Arc<dyn Tamper>>,
    /// The features that the other cards are left with, as if they were of another kind.
    pub features_of_other_cards: Option<Features>,
    /// Says before each step how much VRAM the system allows.
    pub vram_allowed: Option<Arc<dyn Fn() -> Bytes + Send + Sync>>,
}

/// Has a device lost after some steps.
pub(crate) struct DeviceLoss {
    steps_left: AtomicU64,
}

impl DeviceLoss {
    pub fn never() -> Self {
        Self { steps_left: AtomicU64::new(u64::MAX) }
    }

    pub fn after(&self, steps: u64) {
        self.steps_left.store(steps, Ordering::Relaxed);
    }
}

impl Tamper for DeviceLoss {
    fn before_step(&self) -> Result<(), Error> {
        let counted = self.steps_left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1));
        counted.map(drop).map_err(|_| Error::DeviceLost)
    }
}
