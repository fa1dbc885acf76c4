//! The expert table as `route.comp` and `fetch.glsl` read it, and what they leave for the host.

use outcore_ops::scalar::Choice;
use outcore_ops::{Error, ExpertLayer, ExpertTable, Host, Limits, Misses, Place};

use crate::dispatch::Arguments;

const ENTRY_BYTES: usize = 16;
const VICTIM_BYTES: usize = 32;
const NONE: u32 = u32::MAX;
/// An entry's last word: one of the first two, or the third plus the expert's index among its class's victims.
const IN_RAM: u32 = 0;
const CACHED: u32 = 1;
const FIRST_VICTIM: u32 = 2;

/// Where the expert table and the routing's results are. The offsets hold in both scratch and exchange memory.
#[derive(Clone, Debug)]
pub struct ExpertTableLayout {
    pub layers: Vec<ExpertLayer>,
    /// A word for each layer, and a spare one: the first of its class's victims that earlier layers have left.
    pub cursors: usize,
    entries: usize,
    victims: usize,
    /// For each victim, the expert that took its slot.
    claims: usize,
    /// Each layer's choices, end to end.
    log: usize,
    pub end: usize,
    /// Each layer's first slot, for one token.
    first_slots: Vec<usize>,
}

fn words(bytes: &mut [u8], offset: usize, count: usize) -> &mut [u32] {
    bytemuck::cast_slice_mut(&mut bytes[offset..][..count * size_of::<u32>()])
}

/// The offsets of one class's tables.
pub struct VictimTables {
    pub victims: usize,
    pub claims: usize,
}

/// The offsets of the cursor that a layer reads, and of the one that it leaves for the next layer of its class.
pub struct Cursors {
    pub own: usize,
    pub next: usize,
}

/// An expert that the GPU has fetched into a victim's slot. Claims sort by that expert.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    expert: usize,
    victim: usize,
}

impl ExpertTableLayout {
    pub fn new(layers: Vec<ExpertLayer>, limits: Limits, start: usize) -> Self {
        let mut first_slots = vec![0];
        layers.iter().for_each(|layer| first_slots.push(first_slots[first_slots.len() - 1] + layer.used));
        let victims = layers.iter().map(|layer| layer.class + 1).max().unwrap_or(0) * (ExpertTable::MAX_VICTIMS + 1);
        let mut end = start;
        let mut next = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(Place::GRANULE);
            start
        };
        Self {
            cursors: next((layers.len() + 1) * size_of::<u32>()),
            entries: next(layers.last().map_or(0, |layer| layer.experts.end) * ENTRY_BYTES),
            victims: next(victims * VICTIM_BYTES),
            claims: next(victims * size_of::<u32>()),
            log: next(first_slots[layers.len()] * limits.tokens * size_of::<Choice>()),
            end: next(0),
            layers,
            first_slots,
        }
    }

    pub fn entries(&self) -> usize {
        self.entries
    }

    /// The bytes from `cursors` on that a step reads.
    pub fn bytes_read(&self, with_victims: bool) -> usize {
        (if with_victims { self.claims } else { self.victims }) - self.cursors
    }

    pub fn victims(&self, class: usize) -> VictimTables {
        let first = class * (ExpertTable::MAX_VICTIMS + 1);
        VictimTables { victims: self.victims + first * VICTIM_BYTES, claims: self.claims + first * size_of::<u32>() }
    }

    pub fn cursors(&self, layer: usize) -> Cursors {
        let alike = |&other: &usize| self.layers[other].class == self.layers[layer].class;
        let next = (layer + 1..self.layers.len()).find(alike).unwrap_or(self.layers.len());
        let offset = |layer: usize| self.cursors + layer * size_of::<u32>();
        Cursors { own: offset(layer), next: offset(next) }
    }

    /// Where a layer's choices are in a step of `tokens`. The layer after the last gives their end.
    pub fn log(&self, layer: usize, tokens: usize) -> usize {
        self.log + self.first_slots[layer] * tokens * size_of::<Choice>()
    }

    pub fn choices<'a>(&self, exchange: &'a [u8], layer: usize, tokens: usize) -> &'a [Choice] {
        bytemuck::cast_slice(&exchange[self.log(layer, tokens)..self.log(layer + 1, tokens)])
    }

    /// `address` says where kernels are to read an expert. It is 0 for one that they leave alone.
    pub fn write_layer(
        &self,
        exchange: &mut [u8],
        layer: usize,
        expert_table: &ExpertTable,
        mut address: impl FnMut(usize) -> u64,
    ) {
        let experts = self.layers[layer].experts.clone();
        let entries = words(exchange, self.entries + experts.start * ENTRY_BYTES, experts.len() * 4);
        for (entry, expert) in entries.as_chunks_mut().0.iter_mut().zip(experts) {
            let [low, high] = Arguments::halves(address(expert));
            let score = expert_table.scores[expert] + 1.0;
            *entry = [low, high, score.to_bits(), if expert_table.in_vram[expert] { CACHED } else { IN_RAM }];
        }
    }

    /// Writes each class's victims. Every layer's entries must have been written first.
    pub fn write_victims(&self, exchange: &mut [u8], expert_table: &ExpertTable, address: impl Fn(Place) -> u64) {
        words(exchange, self.cursors, self.layers.len()).fill(0);
        for (class, victims) in expert_table.victims.iter().enumerate() {
            let VictimTables { victims: list, claims } = self.victims(class);
            words(exchange, claims, victims.len()).fill(NONE);
            words(exchange, list + victims.len() * VICTIM_BYTES, 8).fill(NONE);
            for (index, victim) in victims.iter().enumerate() {
                let slot = expert_table.places[victim.expert].expect("a victim is cached");
                let [a, b] = Arguments::halves(address(slot));
                let [c, d] = Arguments::halves(address(victim.host_copy));
                let record = [a, b, c, d, victim.expert as u32, expert_table.scores[victim.expert].to_bits()];
                words(exchange, list + index * VICTIM_BYTES, record.len()).copy_from_slice(&record);
                words(exchange, self.entries + victim.expert * ENTRY_BYTES, 4)[3] = FIRST_VICTIM + index as u32;
            }
        }
    }

    /// Tells the host each layer's routing, and then that layer's claims if there could be any.
    pub fn report(&self, exchange: &[u8], tokens: usize, misses: Misses, host: &mut dyn Host) -> Result<(), Error> {
        let mut claimed: Vec<Claim> = Vec::new();
        for (class, victims) in host.expert_table().victims.iter().enumerate().filter(|_| misses == Misses::Fetch) {
            let claims: &[u32] = bytemuck::cast_slice(&exchange[self.victims(class).claims..][..victims.len() * 4]);
            let taken = claims.iter().zip(victims).filter(|(expert, _)| **expert != NONE);
            claimed.extend(taken.map(|(&expert, victim)| Claim { expert: expert as usize, victim: victim.expert }));
        }
        claimed.sort_unstable();
        let mut claimed = claimed.into_iter().peekable();
        for (index, layer) in self.layers.iter().enumerate() {
            host.load_routed_experts(index, self.choices(exchange, index, tokens))?;
            while let Some(Claim { expert, victim }) = claimed.next_if(|claim| layer.experts.contains(&claim.expert)) {
                host.claimed(victim, expert);
            }
        }
        Ok(())
    }
}
