//! The expert table as `route.comp` and `fetch.glsl` read it, and what they leave for the host.

use outcore_ops::scalar::Choice;
use outcore_ops::{CachedExpert, CpuCosts, ExpertLayer, ExpertTable, Host, Limits, Place, Victim};

use crate::dispatch::Arguments;

const ENTRY_BYTES: usize = 16;
const VICTIM_BYTES: usize = 32;
const NONE: u32 = u32::MAX;
/// An entry's last word: one of the first two, or the third plus the expert's index among all layers' victims.
const IN_RAM: u32 = 0;
const CACHED: u32 = 1;
const FIRST_VICTIM: u32 = 2;

/// Where the expert table and the routing's results are. The offsets hold in both scratch and exchange memory.
#[derive(Clone, Debug)]
pub struct ExpertTableLayout {
    pub layers: Vec<ExpertLayer>,
    /// The CPU's costs in this step. The tables that a step reads start here.
    pub cpu_costs: usize,
    pub entries: usize,
    /// [`ExpertTable::MAX_VICTIMS`] for each layer, of which those without a slot are left out.
    pub victims: usize,
    /// For each victim, the expert that took its slot.
    claims: usize,
    /// For each expert of the layer last routed, whether the CPU takes it. Kernels write only those of misses.
    pub for_cpu: usize,
    /// Each layer's choices, end to end.
    log: usize,
    pub end: usize,
    /// Each layer's first slot, for one token.
    first_slots: Vec<usize>,
}

fn words(bytes: &mut [u8], offset: usize, count: usize) -> &mut [u32] {
    bytemuck::cast_slice_mut(&mut bytes[offset..][..count * size_of::<u32>()])
}

impl ExpertTableLayout {
    pub fn new(layers: Vec<ExpertLayer>, limits: Limits, start: usize) -> Self {
        let mut first_slots = vec![0];
        layers.iter().for_each(|layer| first_slots.push(first_slots[first_slots.len() - 1] + layer.used));
        let victims = layers.len() * ExpertTable::MAX_VICTIMS;
        let mut end = start;
        let mut next = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(Place::GRANULE);
            start
        };
        Self {
            cpu_costs: next(size_of::<[u32; 4]>()),
            entries: next(layers.last().map_or(0, |layer| layer.experts.end) * ENTRY_BYTES),
            victims: next(victims * VICTIM_BYTES),
            claims: next(victims * size_of::<u32>()),
            for_cpu: next(layers.iter().map(|layer| layer.experts.len()).max().unwrap_or(0) * size_of::<u32>()),
            log: next(first_slots[layers.len()] * limits.tokens * size_of::<Choice>()),
            end: next(0),
            layers,
            first_slots,
        }
    }

    /// The bytes from `cpu_costs` on that a step reads.
    pub fn bytes_read(&self, with_victims: bool) -> usize {
        (if with_victims { self.claims } else { self.victims }) - self.cpu_costs
    }

    /// The offset of a layer's claims.
    pub fn claims(&self, layer: usize) -> usize {
        self.claims + layer * ExpertTable::MAX_VICTIMS * size_of::<u32>()
    }

    /// Whether the CPU takes an expert, by its index in its layer.
    pub fn is_for_cpu(&self, exchange: &[u8], expert: usize) -> bool {
        bytemuck::cast_slice::<u8, u32>(&exchange[self.for_cpu..self.log])[expert] != 0
    }

    /// Comes before each layer's routing.
    pub fn clear_for_cpu(&self, exchange: &mut [u8]) {
        exchange[self.for_cpu..self.log].fill(0);
    }

    /// Where a layer's choices are in a step of `tokens`. The layer after the last gives their end.
    pub fn log(&self, layer: usize, tokens: usize) -> usize {
        self.log + self.first_slots[layer] * tokens * size_of::<Choice>()
    }

    pub fn choices<'a>(&self, exchange: &'a [u8], layer: usize, tokens: usize) -> &'a [Choice] {
        bytemuck::cast_slice(&exchange[self.log(layer, tokens)..self.log(layer + 1, tokens)])
    }

    /// `address` says where kernels are to read an expert. It is 0 for one that they leave alone, or to the CPU.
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
            let score = expert_table.scores[expert];
            *entry = [low, high, score.to_bits(), if expert_table.in_vram[expert] { CACHED } else { IN_RAM }];
        }
    }

    /// Writes each layer's victims, and the CPU's costs. Every layer's entries must have been written first.
    pub fn write_victims(&self, exchange: &mut [u8], expert_table: &ExpertTable, address: impl Fn(Place) -> u64) {
        let CpuCosts { start, read, further_token, spared } = expert_table.cpu_costs.unwrap_or(CpuCosts::SPARE_ALL);
        words(exchange, self.cpu_costs, 4).copy_from_slice(&[start, read, further_token, spared]);
        self.clear_for_cpu(exchange);
        exchange[self.victims..self.claims].fill(0);
        for (layer, victims) in expert_table.victims.iter().enumerate() {
            words(exchange, self.claims(layer), victims.len()).fill(NONE);
            for (index, Victim { slot, holder }) in (layer * ExpertTable::MAX_VICTIMS..).zip(victims) {
                let record = words(exchange, self.victims + index * VICTIM_BYTES, 6);
                record[..2].copy_from_slice(&Arguments::halves(address(*slot)));
                record[4] = NONE;
                if let Some(CachedExpert { expert, host_copy }) = *holder {
                    record[2..4].copy_from_slice(&Arguments::halves(address(host_copy)));
                    record[4..].copy_from_slice(&[expert as u32, expert_table.scores[expert].to_bits()]);
                    words(exchange, self.entries + expert * ENTRY_BYTES, 4)[3] = FIRST_VICTIM + index as u32;
                }
            }
        }
    }

    /// Tells the host of the slots that a layer has filled.
    pub fn report_claims(&self, exchange: &[u8], layer: usize, host: &mut dyn Host) {
        let offered = host.expert_table().victims[layer].len();
        let claims: &[u32] = bytemuck::cast_slice(&exchange[self.claims(layer)..][..offered * size_of::<u32>()]);
        for (victim, &expert) in claims.iter().enumerate().filter(|(_, expert)| **expert != NONE) {
            host.claimed(layer, victim, expert as usize);
        }
    }
}
