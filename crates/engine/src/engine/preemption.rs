//! Shares one pool of KV pages among requests that together may need several times its size.
//!
//! A request has room for its tokens so far, and takes more as it grows. When the pool runs out, the youngest gives up its
//! pages and waits. They stay cached while there is room, or on disk, and whatever is lost is computed again with the same
//! bits. The oldest never waits, and the pool holds a whole context, so every request finishes.

use outcore_memory::PoolFull;
use outcore_ops::layout::PAGE;

use super::state::Engine;
use crate::error::Error;
use crate::generate::Positions;
use crate::sequence::{Sequence, SequenceId};

/// A request takes room for so many positions at a time, if the pool has it.
const GROWTH: usize = 256;

impl Sequence {
    /// Whether its request has no pages yet, or has given them up.
    pub(super) fn is_waiting(&self) -> bool {
        self.pending() > 0 && self.pages.kv.room() == 0
    }

    /// Room for its tokens, and for some more.
    fn next_room(&self) -> Positions {
        let end = self.request.as_ref().map_or(0, |request| request.end()).min(self.origin.context);
        let in_pages = |positions: usize| positions.next_multiple_of(PAGE).min(end).max(self.ids.len());
        Positions { least: in_pages(self.ids.len()), most: in_pages(self.ids.len() + GROWTH) }
    }
}

impl Engine {
    /// Gives the running requests room for their next step, from the oldest on, as far as the pool has any.
    pub(super) fn make_room(&mut self) -> Result<(), Error> {
        let shares_pool = |sequence: &Sequence| sequence.pending() > 0 && sequence.shares_pool();
        let running = self.sequences.iter().filter(|(_, sequence)| shares_pool(sequence));
        let mut by_age: Vec<SequenceId> = running.map(|(&id, _)| id).collect();
        by_age.sort_by_key(|id| self.sequences[id].arrival);

        for (rank, &id) in by_age.iter().enumerate() {
            while let Err(full) = self.reserve_next(id, rank == 0) {
                let has_pages = |other: &&SequenceId| !self.sequences[other].is_waiting();
                let youngest = by_age[rank..].iter().rfind(has_pages).filter(|&&other| rank > 0 || other != id);
                match self.idle_with_pages().or(youngest.copied()) {
                    Some(victim) => self.preempt(victim),
                    // Only prefixes and budgets can keep the pool from the oldest request.
                    None if rank == 0 => return Err(full.into()),
                    // The younger ones keep their places in the queue.
                    None => return Ok(()),
                }
            }
        }
        Ok(())
    }

    /// A sequence whose request has ended, and that has not been released.
    fn idle_with_pages(&self) -> Option<SequenceId> {
        let is_idle =
            |sequence: &Sequence| sequence.shares_pool() && sequence.pending() == 0 && sequence.pages.kv.room() > 0;
        self.sequences.iter().find(|(_, sequence)| is_idle(sequence)).map(|(&id, _)| id)
    }

    fn reserve_next(&mut self, id: SequenceId, is_oldest: bool) -> Result<(), PoolFull> {
        let sequence = self.sequences.get_mut(&id).expect("the sequence is running");
        let pool = &mut self.runner.kv.pool;
        let room = sequence.next_room();
        if sequence.pages.kv.room() * PAGE >= sequence.ids.len() {
            return Ok(());
        } else if !sequence.is_waiting() {
            return sequence.reserve(room.most, pool).or_else(|_| sequence.reserve(room.least, pool));
        }
        // A younger one that starts with no room to grow would soon have to wait again.
        let room = if is_oldest { room } else { Positions::exactly(room.most) };
        let start = sequence.continued(sequence.ids.clone(), sequence.first_output(), pool);
        let admitted = start.admit_into(&mut sequence.pages, room, pool)?.sequence;
        let wanted = std::mem::take(&mut sequence.checkpoints.wanted);
        *sequence = Sequence { request: sequence.request.take(), arrival: sequence.arrival, ..admitted };
        sequence.checkpoints.wanted = wanted;
        sequence.request.iter_mut().for_each(|request| drop(request.reused(0..sequence.computed)));
        Ok(())
    }

    /// Takes a sequence's pages, and leaves it its tokens and its request.
    pub(super) fn preempt(&mut self, id: SequenceId) {
        const KNOWN: &str = "the caller has found the sequence";
        let sequence = self.sequences.get_mut(&id).expect(KNOWN);
        if sequence.request.is_some() {
            sequence.end_request(&mut self.runner.kv);
        }
        self.save_spilled();
        self.sequences.get_mut(&id).expect(KNOWN).give_up_pages(&mut self.runner.kv.pool);
        self.stop_drafting(id);
    }
}
