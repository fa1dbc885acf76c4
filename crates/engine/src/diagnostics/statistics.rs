//! What an engine holds at this moment, and what it has done.

use outcore_memory::{Account, Bytes, Entry, ExpertUses, PageCounts, Usage};
use outcore_ops::Tier;

use crate::engine::Engine;
use crate::generate::Speculation;
use crate::runner::{CardUse, Counters, ModelRunner};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Statistics {
    /// What is allocated now, with the plan's fixed allowances, and the context on disk.
    pub bytes: Usage,
    /// Adds up to the VRAM and the RAM of `bytes`.
    pub accounts: Vec<Entry>,
    pub budgets: Usage,
    /// Each card. The VRAM above is the first one's.
    pub cards: Vec<CardUse>,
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
    /// The share of those bytes that were in the fastest tier.
    pub expert_hit_rate: Option<f64>,
}

/// What a runner has allocated now, with its allowances.
fn accounts(runner: &ModelRunner) -> Vec<Entry> {
    let mut accounts = runner.plan().layout.arena.accounts();
    accounts.retain(|entry| entry.account != Account::Context);
    if runner.is_asleep() {
        use Account::{Driver, Loader, Process, Requests, Tokenizer};
        accounts.retain(|entry| matches!(entry.account, Process | Tokenizer | Driver | Loader | Requests));
        for account in [Account::Weights, Account::Experts] {
            accounts.push(Entry {
                tier: Tier::Ram,
                account,
                bytes: runner.slab_bytes(Tier::Ram, account == Account::Experts),
            });
        }
        let of_others = runner.other_cards.iter().map(|card| card.lease.held().ram).sum();
        accounts.push(Entry { tier: Tier::Ram, account: Account::OtherCards, bytes: of_others });
    }
    let pages = |tier| Entry { tier, account: Account::Context, bytes: runner.kv.pool.slab_bytes(tier) };
    accounts.extend([Tier::Vram, Tier::Ram].map(pages));
    accounts.retain(|entry| entry.bytes > Bytes::ZERO);
    accounts.sort_by_key(|entry| (entry.tier, entry.account));
    accounts
}

impl Engine {
    pub fn statistics(&mut self) -> Statistics {
        let Counters { steps, tokens, experts: ExpertUses { vram, ram, disk, .. } } = self.runner.counters();
        let accounts = accounts(&self.runner);
        let plan = self.plan();
        let held = |tier| accounts.iter().filter(|entry| entry.tier == tier).map(|entry| entry.bytes).sum();
        let hits = if plan.budgets.vram > Bytes::ZERO { vram } else { ram };
        let all = vram + ram + disk;
        Statistics {
            bytes: Usage { vram: held(Tier::Vram), ram: held(Tier::Ram), disk: self.runner.disk_bytes() },
            accounts,
            budgets: plan.budgets,
            cards: self.runner.card_uses(),
            weights_on_disk: self.runner.all_cards().map(|card| card.plan().on_disk).sum(),
            pages: self.pages(),
            steps,
            tokens,
            speculation: self.speculation,
            expert_bytes: Usage { vram: Bytes(vram as u64), ram: Bytes(ram as u64), disk: Bytes(disk as u64) },
            expert_hit_rate: (all > 0.0).then(|| hits / all),
        }
    }
}
