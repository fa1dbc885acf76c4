//! Makes a plan's slabs. Where the system refuses one, it plans again with what was given, and says so once.

use outcore_memory::Slab;
use outcore_ops::Error::OutOfMemory;

use crate::context::Context;
use crate::{Account, Bytes, Error, Notice, Setup, Tier};

impl Setup {
    /// Frees the slabs that there are, fits the pages to the plan, and makes the plan's slabs. If `filled`, the slabs
    /// of experts hold their homes, and this returns whether the plan has the same ones, which it has then kept.
    pub(crate) fn allocate(&mut self, mut context: Option<&mut Context>, mut filled: bool) -> Result<bool, Error> {
        loop {
            let layout = &self.plan.layout;
            let homes = self.slabs.iter().copied().filter(Slab::holds_experts);
            filled &= layout.experts.has_homes() && homes.eq(layout.arena.slabs().filter(Slab::holds_experts));
            let backend = self.processor.backend();
            self.slabs
                .extract_if(.., |slab| !(filled && slab.holds_experts()))
                .for_each(|slab| backend.release(slab.id));

            let mut made = [Bytes::ZERO; 2];
            if let Some(context) = &mut context {
                context.refit(backend, layout.room)?;
                made = [Tier::Vram, Tier::Ram].map(|tier| context.pool.slab_bytes(tier));
            }
            let result = layout.arena.slabs().try_for_each(|slab @ Slab { id, tier, bytes }| {
                let (held, limit) = (&mut made[tier as usize], self.options.refuse_after[tier as usize]);
                if limit.is_some_and(|limit| *held + Bytes::of(bytes) > limit) {
                    return Err(OutOfMemory { tier, bytes });
                } else if !(filled && slab.holds_experts()) {
                    backend.allocate(id, tier, bytes)?;
                    self.slabs.push(slab);
                }
                *held += Bytes::of(bytes);
                Ok(())
            });
            let Err(refusal @ OutOfMemory { tier, bytes }) = result else { return Ok(result.map(|()| filled)?) };
            self.limit_slabs(tier, made[tier as usize] + Bytes::of(bytes / 2));
            // Once there are sequences, the context stays as long as it is.
            let fits = match context {
                None => self.plan_with_less(),
                Some(_) => self.replan(&self.model.clone()).map(|plan| self.plan = plan),
            };
            fits.map_err(|_| refusal)?;
            self.note_refusal(tier);
        }
    }

    fn limit_slabs(&mut self, tier: Tier, bytes: Bytes) {
        use Account::{Drafter, Driver, Loader, Process, Requests, SharedVram, Tokenizer};
        let accounts = self.plan.accounts.iter().filter(|entry| entry.tier == tier);
        let others = accounts.filter(|entry| {
            matches!(entry.account, Process | Tokenizer | Driver | Loader | Requests | SharedVram | Drafter)
        });
        let bytes = bytes + others.map(|entry| entry.bytes).sum();
        match tier {
            Tier::Vram => self.terms.budgets.vram = Some(bytes),
            Tier::Ram => {
                self.terms.budgets.ram = bytes;
                self.terms.ram_withheld = true;
            }
        }
    }

    pub(crate) fn note_refusal(&mut self, tier: Tier) {
        if !std::mem::replace(&mut self.refusals_noted[tier as usize], true) {
            self.notices.push(if tier == Tier::Vram { Notice::VramRefused } else { Notice::RamRefused });
        }
    }
}
