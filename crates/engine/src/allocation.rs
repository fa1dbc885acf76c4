//! Makes a plan's slabs. Where the system refuses one, it plans again with what was given, and says so once.

use outcore_memory::PagePool;
use outcore_ops::Error::OutOfMemory;

use crate::{Account, Bytes, Error, Notice, Setup, Tier};

impl Setup {
    pub(crate) fn allocate(&mut self) -> Result<PagePool, Error> {
        loop {
            let (mut pool, backend) = (self.plan.layout.pool.clone(), self.processor.backend());
            let (mut slabs, mut made) = (Vec::new(), [Bytes::ZERO; 2]);
            let result = pool.make_slabs(&mut |slab, tier, bytes| {
                let (held, limit) = (&mut made[tier as usize], self.options.refuse_after[tier as usize]);
                if limit.is_some_and(|limit| *held + Bytes::of(bytes) > limit) {
                    return Err(OutOfMemory { tier, bytes });
                }
                backend.allocate(slab, tier, bytes)?;
                slabs.push(slab);
                *held += Bytes::of(bytes);
                Ok(())
            });
            let Err(refusal @ OutOfMemory { tier, bytes }) = result else { return Ok(result.map(|()| pool)?) };
            slabs.into_iter().for_each(|slab| backend.release(slab));
            self.limit_slabs(tier, made[tier as usize] + Bytes::of(bytes / 2));
            self.plan_with_less().map_err(|_| refusal)?;
            self.note_refusal(tier);
        }
    }

    fn limit_slabs(&mut self, tier: Tier, bytes: Bytes) {
        use Account::{Driver, Loader, Process, SharedVram, Tokenizer};
        let accounts = self.plan.accounts.iter();
        let others =
            accounts.filter(|entry| matches!(entry.account, Process | Tokenizer | Driver | Loader | SharedVram));
        match tier {
            Tier::Vram => self.terms.budgets.vram = Some(bytes),
            Tier::Ram => {
                self.terms.budgets.ram = bytes + others.map(|entry| entry.bytes).sum();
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
