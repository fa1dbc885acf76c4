//! What a runner tells of its cards. Each card after the first has a runner of its own, for its part of the graph.

use outcore_memory::{Bytes, Entry, Estimate, ExpertUses, Rates};
use outcore_ops::Tier;

use super::model_runner::ModelRunner;

/// What a model has on one card.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CardUse {
    /// The card's name, for people.
    pub device: String,
    pub budget: Bytes,
    /// The VRAM that the plan takes once every sequence is full, in all and by account.
    pub planned: Bytes,
    pub accounts: Vec<Entry>,
    /// The VRAM that is allocated now.
    pub allocated: Bytes,
    /// The weights that the card computes with, wherever they are.
    pub weights: Bytes,
    /// See [`outcore_memory::Plan`]. These are of the card's own part of the model.
    pub pageable: Bytes,
    pub on_disk: Bytes,
    /// The least VRAM that runs that part.
    pub least: Bytes,
}

impl ModelRunner {
    /// This runner, and those of its other cards.
    pub fn all_cards(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.other_cards)
    }

    /// Calls `work` for the other cards, and then for this one, which plans with what those leave.
    pub fn on_all_cards<Error>(&mut self, mut work: impl FnMut(&mut Self) -> Result<(), Error>) -> Result<(), Error> {
        self.other_cards.iter_mut().try_for_each(&mut work)?;
        work(self)
    }

    /// Takes the whole graph back, before the load. The runner must then plan again.
    pub fn leave_other_cards(&mut self) {
        if !std::mem::take(&mut self.other_cards).is_empty() {
            self.unpacked = self.unpacked.whole();
            self.model = self.unpacked.clone();
            self.current.inputs.most_ubatch = usize::MAX;
        }
    }

    /// It is empty on the CPU.
    pub fn card_uses(&self) -> Vec<CardUse> {
        let card_use = |card: &Self| CardUse {
            device: card.device.name(card.options.isa(), card.cpu_threads),
            budget: card.plan().budgets.vram,
            planned: card.plan().bytes.vram,
            accounts: card.plan().accounts.iter().copied().filter(|entry| entry.tier == Tier::Vram).collect(),
            allocated: card.allocated_in(card.device.backend.memories().of(Tier::Vram)),
            weights: Bytes::of(card.model.graph.weight_bytes()),
            pageable: card.plan().pageable,
            on_disk: card.plan().on_disk,
            least: card.plan().minimum_bytes.vram,
        };
        self.all_cards().filter(|card| card.device.gpu.is_some()).map(card_use).collect()
    }

    /// See [`outcore_memory::Plan::estimate`]. `rates` and `uses` are the first card's. They stand in for the rates of
    /// another that has not been measured.
    pub fn estimate(&self, rates: Rates, tokens: usize, kv_positions: usize, uses: Option<ExpertUses>) -> Estimate {
        let first = self.plan().estimate(&self.model.graph, rates, tokens, kv_positions, uses);
        self.other_cards.iter().fold(first, |sum, card| {
            let own = Some(card.inputs().rates).filter(|own| own.link.is_some());
            let rates = Rates { disk: rates.with_usual_disk().disk, ..own.unwrap_or(rates) };
            sum.followed_by(card.plan().estimate(&card.model.graph, rates, tokens, 0, None))
        })
    }
}
