//! What an engine holds at this moment, and what it has done.

use outcore_memory::{Slab, Uses};

use crate::executor::Executor;
use crate::{Account, Bytes, Engine, Entry, PageCounts, Speculation, Tier, Usage};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Statistics {
    /// What is allocated now, with the plan's fixed allowances, and the context on disk.
    pub bytes: Usage,
    /// Adds up to the VRAM and the RAM of `bytes`.
    pub accounts: Vec<Entry>,
    pub budgets: Usage,
    /// The weights that are read from the model's files as needed.
    pub weights_on_disk: Bytes,
    pub pages: PageCounts,
    /// The steps since the load, and the tokens that they computed.
    pub steps: u64,
    pub tokens: u64,
    /// Over all requests.
    pub speculation: Speculation,
    /// The bytes of the experts that steps have chosen, by where they were found. Experts that all fit in the fastest
    /// tier are not counted.
    pub expert_bytes: Usage,
    /// The share of those that were in the fastest tier.
    pub expert_hit_rate: Option<f64>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counters {
    pub steps: u64,
    pub tokens: u64,
    pub speculation: Speculation,
    experts: Uses,
}

impl Executor {
    /// Takes over the layout's count, which would end with it.
    pub fn count_experts(&mut self) {
        let Uses { vram, ram, disk } = self.tiers.as_mut().and_then(|tiers| tiers.take_uses()).unwrap_or_default();
        let sum = self.counters.experts;
        self.counters.experts = Uses { vram: sum.vram + vram, ram: sum.ram + ram, disk: sum.disk + disk };
    }

    fn accounts(&self) -> Vec<Entry> {
        use Account::{Context, Driver, Loader, Process, Requests, Tokenizer};
        let mut accounts = self.setup.plan.layout.arena.accounts();
        accounts.retain(|entry| entry.account != Context);
        if self.asleep {
            accounts.retain(|entry| matches!(entry.account, Process | Tokenizer | Driver | Loader | Requests));
            for (account, experts) in [(Account::Weights, false), (Account::Experts, true)] {
                let slabs = self.setup.slabs.iter().filter(|slab| Slab::holds_experts(slab) == experts);
                accounts.push(Entry { tier: Tier::Ram, account, bytes: slabs.map(|it| Bytes::of(it.bytes)).sum() });
            }
        }
        let pages = |tier| Entry { tier, account: Context, bytes: self.context.pool.slab_bytes(tier) };
        accounts.extend([Tier::Vram, Tier::Ram].map(pages));
        accounts.retain(|entry| entry.bytes > Bytes::ZERO);
        accounts.sort_by_key(|entry| (entry.tier, entry.account));
        accounts
    }
}

impl Engine {
    pub fn statistics(&mut self) -> Statistics {
        self.executor.count_experts();
        let (accounts, plan) = (self.executor.accounts(), self.plan());
        let Counters { steps, tokens, speculation, experts: Uses { vram, ram, disk } } = self.executor.counters;
        let held = |tier| accounts.iter().filter(|entry| entry.tier == tier).map(|entry| entry.bytes).sum();
        let (hits, all) = (if plan.budgets.vram > Bytes::ZERO { vram } else { ram }, vram + ram + disk);
        Statistics {
            bytes: Usage { vram: held(Tier::Vram), ram: held(Tier::Ram), disk: self.executor.disk_bytes() },
            accounts,
            budgets: plan.budgets,
            weights_on_disk: plan.on_disk,
            pages: self.pages(),
            steps,
            tokens,
            speculation,
            expert_bytes: Usage { vram: Bytes(vram as u64), ram: Bytes(ram as u64), disk: Bytes(disk as u64) },
            expert_hit_rate: (all > 0.0).then(|| hits / all),
        }
    }
}
