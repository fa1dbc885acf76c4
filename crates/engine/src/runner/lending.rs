//! How a runner takes up memory that its draft model has left, and gives it back.

use outcore_memory::Bytes;

use super::model_runner::ModelRunner;
use crate::error::Error;
use crate::runtime::Share;

impl ModelRunner {
    /// How much of what is on a slow path so much more memory would take off it, from 0 up. Such bytes are most of a
    /// step's time, so this stands for the share of that time which it would save.
    pub fn share_of_overflow(&self, more: Share) -> f64 {
        let plan = self.plan();
        let outside = if plan.budgets.vram > Bytes::ZERO {
            let pages = self.kv.pool.held().saturating_sub(plan.layout.room.vram);
            (more.vram, plan.outside_vram + Bytes::of(pages * plan.layout.page_bytes))
        } else {
            (more.ram, plan.on_disk)
        };
        match outside {
            (_, Bytes::ZERO) => 0.0,
            (more, outside) => more.0 as f64 / outside.0 as f64,
        }
    }

    /// What a sleeping runner's lease must grow by for its plan.
    pub fn lacks_for_waking(&self) -> Share {
        self.current.share.saturating_sub(self.lease.held())
    }

    /// Takes up what a draft model has left. More memory is no reason to fail, since the old plan can still finish.
    pub fn take_up_spare_memory(&mut self) {
        let runtime = self.runtime.clone();
        let _planning = runtime.planning();
        self.fit_offer(Share::default()).ok();
    }

    /// Changes to a plan for all that its lease is offered, but for what is to be `left` free.
    pub fn fit_offer(&mut self, left: Share) -> Result<(), Error> {
        let offer = self.lease.offer();
        let usual = self.lease.limit;
        let offered = Share { vram: offer.vram.unwrap_or_default(), ram: offer.ram, pinned: offer.pinned };
        self.lease.limit = offered.saturating_sub(offer.unrelated).saturating_sub(left);
        let plan = self.planner().plan(self.inputs());
        self.lease.limit = usual;
        let plan = plan?;
        self.kv.check_fit(plan.plan.layout.room)?;
        self.due = None;
        self.change_to(plan)
    }
}
