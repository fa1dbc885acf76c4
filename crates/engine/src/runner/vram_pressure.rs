//! Keeps a runner within the VRAM that the system allows it, which Windows changes as other programs come and go. Past
//! that, a driver moves memory out to RAM in silence.

use std::time::{Duration, Instant};

use outcore_memory::Bytes;

use super::model_runner::{ModelRunner, VramPressure};
use crate::error::Error;
use crate::notice::Notice;

/// How often the driver is asked.
const PERIOD: Duration = Duration::from_secs(1);
/// A new plan leaves one part in this many of what is allowed. Some VRAM is taken back once twice that much more is
/// free, and all of it once nearly as much is allowed as ever was.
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
        self.vram_pressure.most_allowed = self.vram_pressure.most_allowed.max(allowed);
        let VramPressure { usual_limit, tried, most_allowed, .. } = self.vram_pressure;
        let wavering = Bytes(margin.0 / 4);
        let is_overdrawn = allowed < reserved;
        let holds_budget = allowed >= self.runtime.cards().vram_budget(&self.device);
        let is_over = !is_overdrawn && holds_budget && allowed + wavering >= most_allowed;
        let usual = usual_limit.unwrap_or(before);
        let limit = if is_over { usual } else { (allowed - margin).saturating_sub(offer.unrelated.vram).min(usual) };
        let may_grow = usual_limit.is_some() && (is_over || limit > before + margin + margin);
        let is_news = tried.is_none_or(|tried| tried.0.abs_diff(allowed.0) > wavering.0);
        if !((is_overdrawn || may_grow) && is_news) {
            return Ok(());
        }

        self.vram_pressure.tried = Some(allowed);
        self.lease.limit.vram = limit;
        let plan = self.planner().plan(self.inputs()).ok().filter(|it| self.kv.check_fit(it.plan.layout.room).is_ok());
        let Some(plan) = plan else {
            self.lease.limit.vram = before;
            self.vram_pressure.is_overdrawn = is_overdrawn;
            self.notices.extend(is_overdrawn.then_some(Notice::VramOverdrawn { allowed }));
            return Ok(());
        };
        self.due = None;
        if let Err(error) = self.change_to(plan) {
            self.lease.limit.vram = before;
            // More VRAM is no reason to fail requests that the old plan can finish.
            return if is_overdrawn { Err(error) } else { Ok(()) };
        }
        self.vram_pressure.usual_limit = Some(usual).filter(|_| !is_over);
        self.notices.push(Notice::VramChanged { vram: self.plan().budgets.vram });
        Ok(())
    }
}
