//! Keeps a runner within the VRAM that the system allows it, which Windows changes as other programs come and go. Past
//! that, a driver moves memory out to RAM in silence.

use std::time::{Duration, Instant};

use outcore_memory::Bytes;

use super::model_runner::{ModelRunner, VramPressure};
use crate::error::Error;
use crate::notice::Notice;

/// How often the driver is asked.
const PERIOD: Duration = Duration::from_secs(1);
/// A new plan leaves one part in this many of what is allowed. VRAM is taken back once twice that much more is free.
const MARGIN_SHARE: u64 = 16;

impl ModelRunner {
    /// Changes a card's layout if its VRAM is no longer allowed, or is allowed again.
    pub fn follow_vram_pressure(&mut self) -> Result<(), Error> {
        self.on_all_cards(|card| card.vram_allowed_now().map_or(Ok(()), |allowed| card.keep_within(allowed)))
    }

    /// Gives `None` unless it is time to ask. A driver that fails to say will fail the step too.
    fn vram_allowed_now(&mut self) -> Option<Bytes> {
        let gpu = self.device.gpu.as_ref().filter(|_| !self.is_asleep())?;
        if let Some(rigged) = &self.vram_pressure.rigged {
            return Some(rigged());
        }
        let is_due = self.vram_pressure.asked.is_none_or(|asked| asked.elapsed() >= PERIOD);
        if !is_due || gpu.description().shares_ram {
            return None;
        }
        self.vram_pressure.asked = Some(Instant::now());
        gpu.vram_allowed().ok().map(Bytes)
    }

    fn keep_within(&mut self, allowed: Bytes) -> Result<(), Error> {
        let offer = self.lease.offer();
        let reserved = offer.taken.vram + self.lease.held().vram;
        let margin = Bytes(allowed.0 / MARGIN_SHARE);
        let before = self.lease.limit.vram;
        let VramPressure { usual_limit, tried, .. } = self.vram_pressure;
        let usual = usual_limit.unwrap_or(before);
        let limit = (allowed - margin).saturating_sub(offer.unrelated.vram).min(usual);
        let is_due = allowed < reserved || usual_limit.is_some() && limit > before + margin + margin;
        let is_news = tried.is_none_or(|tried| tried.0.abs_diff(allowed.0) > margin.0);
        if !(is_due && is_news) {
            return Ok(());
        }

        self.vram_pressure.tried = Some(allowed);
        self.lease.limit.vram = limit;
        let plan = self.planner().plan(self.inputs()).ok().filter(|it| self.kv.check_fit(it.plan.layout.room).is_ok());
        let Some(plan) = plan else {
            self.lease.limit.vram = before;
            self.notices.extend((allowed < reserved).then_some(Notice::VramOverdrawn { allowed }));
            return Ok(());
        };
        let vram = plan.plan.budgets.vram;
        self.due = None;
        self.change_to(plan).inspect_err(|_| self.lease.limit.vram = before)?;
        self.vram_pressure.usual_limit = Some(usual).filter(|&usual| vram < usual.min(self.vram_budget()));
        self.lease.limit.vram = self.vram_pressure.usual_limit.map_or(usual, |_| limit);
        self.notices.push(Notice::VramChanged { vram });
        Ok(())
    }

    fn vram_budget(&self) -> Bytes {
        self.runtime.budgets_of(&self.device).vram.unwrap_or_default()
    }
}
