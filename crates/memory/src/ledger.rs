//! Named accounts under each tier's budget.

use std::collections::BTreeMap;
use std::fmt;

use outcore_ops::{Memories, SlabOwner, Tier};

use crate::Bytes;

/// What memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Account {
    /// Dense matrices, and vectors.
    Weights,
    Experts,
    /// KV pages.
    Context,
    /// Values between operations.
    Scratch,
    /// VRAM that holds weights while decoding, and scratch and streamed weights during a long prompt.
    PrefillWorkspace,
    /// RAM that dense weights are read into from disk.
    Stream,
    /// A step's inputs and logits.
    Exchange,
    /// All that a drafter takes: its weights, its context and its working memory.
    Drafter,
    /// VRAM on a device that takes it from the system's RAM.
    SharedVram,
    /// Code, stacks, the model's headers, and each sequence's ids.
    Process,
    Tokenizer,
    /// The GPU driver's own memory, and the buffers that copies go through.
    Driver,
    /// Buffers for reading weights, and for reading and writing pages.
    Loader,
    /// Prompts, schemas and answers, and a server's connections and bodies.
    Requests,
    /// All that the other models of the same runtime take.
    OtherModels,
}

impl Account {
    /// Whether it is memory that a model's own slabs hold. The other accounts are allowances, or others' memory.
    #[doc(hidden)]
    pub fn is_in_slabs(self) -> bool {
        use Account::{Context, Exchange, Experts, PrefillWorkspace, Scratch, Stream, Weights};
        matches!(self, Weights | Experts | Context | Scratch | PrefillWorkspace | Stream | Exchange)
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Weights => "weights",
            Self::Experts => "experts",
            Self::Context => "context",
            Self::Scratch => "scratch",
            Self::PrefillWorkspace => "weights, lent to prefill",
            Self::Stream => "weights from disk",
            Self::Exchange => "exchange",
            Self::Drafter => "drafter",
            Self::SharedVram => "shared VRAM",
            Self::Process => "process",
            Self::Tokenizer => "tokenizer",
            Self::Driver => "driver",
            Self::Loader => "loader",
            Self::Requests => "requests",
            Self::OtherModels => "other models",
        })
    }
}

/// What one account holds in one tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub tier: Tier,
    pub account: Account,
    pub bytes: Bytes,
}

/// A size for each tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub vram: Bytes,
    pub ram: Bytes,
    pub disk: Bytes,
}

/// What one model may allocate, and where.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budgets {
    /// The memories that `vram` and `ram` are of.
    pub memories: Memories,
    /// Whose slabs they are.
    pub owner: SlabOwner,
    /// `None` where everything lives in RAM.
    pub vram: Option<Bytes>,
    pub ram: Bytes,
    /// For live history that has no room in memory.
    pub disk: Bytes,
    /// Whether VRAM is the system's RAM, so that it counts under both budgets.
    pub vram_is_ram: bool,
    /// The most that the device gives in one piece.
    pub max_allocation: Bytes,
}

impl Budgets {
    pub(crate) fn fastest(&self) -> Tier {
        if self.vram.is_some() { Tier::Vram } else { Tier::Ram }
    }

    pub(crate) fn of(&self, tier: Tier) -> Bytes {
        match tier {
            Tier::Vram => self.vram.unwrap_or_default(),
            Tier::Ram => self.ram,
        }
    }
}

/// A charge did not fit under a budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverBudget;

#[derive(Clone, Debug)]
pub(crate) struct Ledger {
    budgets: Budgets,
    accounts: BTreeMap<(Tier, Account), Bytes>,
}

impl Ledger {
    pub fn new(budgets: Budgets) -> Self {
        Self { budgets, accounts: BTreeMap::new() }
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let held = self.accounts.iter().filter(|(_, bytes)| **bytes > Bytes::ZERO);
        held.map(|(&(tier, account), &bytes)| Entry { tier, account, bytes })
    }

    pub fn used(&self, tier: Tier) -> Bytes {
        self.entries().filter(|entry| entry.tier == tier).map(|entry| entry.bytes).sum()
    }

    pub fn room(&self, tier: Tier) -> Bytes {
        let own = self.budgets.of(tier) - self.used(tier);
        if self.is_shared(tier) { own.min(self.room(Tier::Ram)) } else { own }
    }

    pub fn charge(&mut self, tier: Tier, account: Account, bytes: Bytes) -> Result<(), OverBudget> {
        if bytes > self.room(tier) {
            return Err(OverBudget);
        }
        *self.accounts.entry((tier, account)).or_default() += bytes;
        if self.is_shared(tier) {
            *self.accounts.entry((Tier::Ram, Account::SharedVram)).or_default() += bytes;
        }
        Ok(())
    }

    fn is_shared(&self, tier: Tier) -> bool {
        tier == Tier::Vram && self.budgets.vram_is_ram
    }
}
