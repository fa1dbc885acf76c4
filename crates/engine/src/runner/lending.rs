//! How a runner takes up memory that its draft model has left, and gives it back.

use outcore_memory::{Bytes, Estimate};
use outcore_ops::layout::PAGE;

use super::model_runner::ModelRunner;
use crate::error::Error;
use crate::load::USUAL_RATES;
use crate::runtime::Share;

impl ModelRunner {
    /// The share of a decode step's time that so much more memory would save. It takes bytes off the slow paths, whose time
    /// falls with them.
    pub fn time_saved_by(&self, more: Share) -> f64 {
        let plan = self.plan();
        let on_gpu = plan.budgets.vram > Bytes::ZERO;
        let pages_in_ram = self.kv.pool.held().saturating_sub(plan.layout.room.vram);
        let outside_vram = plan.outside_vram + Bytes::of(pages_in_ram * plan.layout.page_bytes);
        let (freed, overflow) = if on_gpu { (more.vram, outside_vram) } else { (more.ram, plan.on_disk) };
        if overflow == Bytes::ZERO {
            return 0.0;
        }
        let rates = Some(self.inputs().rates).filter(|rates| rates.cpu.or(rates.link).is_some()).unwrap_or(USUAL_RATES);
        let rates = rates.with_usual_disk();
        let Estimate { traffic, decode_tok_s, .. } = self.estimate(rates, 1, self.kv.pool.held() * PAGE, None);
        let seconds = |bytes: Bytes, rate: Option<f64>| rate.map_or(0.0, |rate| bytes.0 as f64 / rate);
        let from_ram =
            if on_gpu { seconds(traffic.link, rates.link).max(seconds(traffic.cpu, rates.cpu)) } else { 0.0 };
        let slow_share = (from_ram + seconds(traffic.disk, rates.disk)) * decode_tok_s;
        slow_share.min(1.0) * (freed.0 as f64 / overflow.0 as f64).min(1.0)
    }

    /// What it is likely to take to give weights more memory. Where some are on disk, it is a load.
    pub fn seconds_to_change_layout(&self) -> f64 {
        self.rebalance.cost(self.plan().on_disk == Bytes::ZERO).as_secs_f64()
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
