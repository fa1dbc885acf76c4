//! Named accounts under each memory's budget.

use std::collections::BTreeMap;
use std::fmt;

use outcore_ops::{Memories, MemoryId, SlabOwner, Tier};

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
    /// Pinned RAM that weights are copied into from pageable RAM.
    PinnedStaging,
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
    /// The RAM of the model's layers on its other cards.
    OtherCards,
    /// All that the other models of the same runtime take.
    OtherModels,
}

impl Account {
    /// Whether a model's own slabs hold the account's memory. The other accounts are allowances, or others' memory.
    #[doc(hidden)]
    pub fn is_in_slabs(self) -> bool {
        use Account::{Context, Exchange, Experts, PinnedStaging, PrefillWorkspace, Scratch, Stream, Weights};
        matches!(self, Weights | Experts | Context | Scratch | PrefillWorkspace | Stream | PinnedStaging | Exchange)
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
            Self::PinnedStaging => "pinned staging",
            Self::Exchange => "exchange",
            Self::Drafter => "drafter",
            Self::SharedVram => "shared VRAM",
            Self::Process => "process",
            Self::Tokenizer => "tokenizer",
            Self::Driver => "driver",
            Self::Loader => "loader",
            Self::Requests => "requests",
            Self::OtherCards => "other cards",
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
    /// The owner of the model's slabs.
    pub owner: SlabOwner,
    /// The device's budget, or `None` where everything lives in RAM.
    pub vram: Option<Bytes>,
    pub ram: Bytes,
    /// How much of that may be pinned for a GPU.
    pub pinned: Bytes,
    /// The budget of the spill file, for KV that is in use and has no room in memory.
    pub disk: Bytes,
    /// Whether VRAM is the system's RAM, so that it counts under both budgets.
    pub vram_is_ram: bool,
    /// The most that the device gives in one piece.
    pub max_allocation: Bytes,
}

impl Budgets {
    /// The memory that steps work in.
    pub(crate) fn fastest(&self) -> MemoryId {
        self.memories.device.filter(|_| self.vram.is_some()).unwrap_or(self.memories.host)
    }

    pub(crate) fn of(&self, memory: MemoryId) -> Bytes {
        match memory.tier() {
            Tier::Vram => self.vram.unwrap_or_default(),
            Tier::Ram => self.ram,
        }
    }

    /// Whether some of a GPU's RAM can only be pageable.
    pub(crate) fn limits_pinning(&self) -> bool {
        self.memories.host == MemoryId::Pinned && self.pinned < self.ram
    }

    /// The memory that `memory` is a part of, if there is one: an integrated GPU takes its VRAM from RAM.
    fn taken_from(&self, memory: MemoryId) -> Option<MemoryId> {
        (self.vram_is_ram && self.memories.device == Some(memory)).then_some(MemoryId::Pageable)
    }
}

/// A charge did not fit under a budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverBudget;

/// What one plan has charged to each account in each memory.
#[derive(Clone, Debug)]
pub(crate) struct PlanAccounts {
    budgets: Budgets,
    charged: BTreeMap<(MemoryId, Account), Bytes>,
}

impl PlanAccounts {
    pub fn new(budgets: Budgets) -> Self {
        Self { budgets, charged: BTreeMap::new() }
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let mut by_tier = BTreeMap::<(Tier, Account), Bytes>::new();
        for (&(memory, account), &bytes) in self.charged.iter().filter(|(_, bytes)| **bytes > Bytes::ZERO) {
            *by_tier.entry((memory.tier(), account)).or_default() += bytes;
        }
        by_tier.into_iter().map(|((tier, account), bytes)| Entry { tier, account, bytes })
    }

    pub fn sum(&self, counts: impl Fn(MemoryId, Account) -> bool) -> Bytes {
        self.charged.iter().filter(|((memory, account), _)| counts(*memory, *account)).map(|(_, &bytes)| bytes).sum()
    }

    /// What the budget of a memory's tier has left.
    pub fn unspent(&self, memory: MemoryId) -> Bytes {
        self.budgets.of(memory) - self.sum(|other, _| other.tier() == memory.tier())
    }

    /// How much more may be pinned, if RAM has it.
    pub fn unspent_pinned(&self) -> Bytes {
        self.budgets.pinned - self.sum(|memory, _| memory == MemoryId::Pinned)
    }

    /// The most that can still be charged to a memory.
    pub fn room(&self, memory: MemoryId) -> Bytes {
        let own = self.unspent(memory);
        match self.budgets.taken_from(memory) {
            Some(whole) => own.min(self.room(whole)),
            None if memory == MemoryId::Pinned => own.min(self.unspent_pinned()),
            None => own,
        }
    }

    pub fn charge(&mut self, memory: MemoryId, account: Account, bytes: Bytes) -> Result<(), OverBudget> {
        if bytes > self.room(memory) {
            return Err(OverBudget);
        }
        *self.charged.entry((memory, account)).or_default() += bytes;
        if let Some(whole) = self.budgets.taken_from(memory) {
            *self.charged.entry((whole, Account::SharedVram)).or_default() += bytes;
        }
        Ok(())
    }
}
