//! Offers each layer of a step some slots of VRAM, which its kernels may fill with the experts that it misses.

use outcore_ops::{CachedExpert, CpuCosts, ExpertTable, Victim};

use super::ExpertCache;

impl ExpertCache {
    /// Names the slots that a step of `tokens` may overwrite: the free ones, and then those of the worst experts. Every
    /// expert must have a host copy. With `cpu_costs`, the CPU takes a share of the step's misses.
    pub fn offer_victims(&mut self, tokens: usize, cpu_costs: Option<CpuCosts>) {
        self.table.cpu_costs = cpu_costs;
        self.table.victims.iter_mut().for_each(Vec::clear);
        for class in 0..self.classes.len() {
            let layers: Vec<usize> = (0..self.layers.len()).filter(|&at| self.layers[at].class == class).collect();
            let choices = tokens * self.layers[layers[0]].used;
            let each = choices.min(ExpertTable::MAX_VICTIMS);

            let free = self.classes[class].free_vram.iter().rev().take(each * layers.len());
            let mut victims: Vec<Victim> = free.map(|&slot| Victim { slot, holder: None }).collect();
            let worst = self.worst_in_vram(class, each * layers.len() - victims.len());
            victims.extend(worst.into_iter().map(|expert| self.victim(expert)));

            // A large step will use nearly all experts of the layers ahead, so a layer takes only from those behind it.
            let is_large = choices >= self.layers[layers[0]].experts.len();
            for (turn, victim) in victims.into_iter().enumerate() {
                let suits = |&&layer: &&usize| {
                    let is_behind = victim.holder.is_none_or(|it| it.expert < self.layers[layer].experts.start);
                    self.table.victims[layer].len() < each && (is_behind || !is_large)
                };
                let mut by_turns = layers.iter().cycle().skip(turn % layers.len()).take(layers.len());
                if let Some(&layer) = by_turns.find(suits) {
                    self.table.victims[layer].push(victim);
                }
            }
        }
    }

    fn victim(&self, expert: usize) -> Victim {
        let host_copy = self.table.host_copies[expert].expect("each expert has a host copy");
        Victim {
            slot: self.vram(expert).expect("a victim is cached"),
            holder: Some(CachedExpert { expert, host_copy }),
        }
    }

    /// Notes that a step has put one of a layer's experts into the slot of the layer's victim with this index.
    pub fn claim(&mut self, layer: usize, victim: usize, expert: usize) {
        let Victim { slot, holder } = self.table.victims[layer][victim];
        match holder {
            Some(holder) => self.set_vram(holder.expert, None),
            None => {
                let free = &mut self.classes[self.layers[layer].class].free_vram;
                free.remove(free.iter().rposition(|&other| other == slot).expect("the slot is free"));
            }
        }
        self.set_vram(expert, Some(slot));
    }
}
