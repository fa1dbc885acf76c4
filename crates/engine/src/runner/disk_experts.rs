//! Keeps the disk busy during a step: with the experts that the last layer has chosen, and then with those that later
//! layers are guessed to choose. A guess only fills a slot of RAM sooner, and so changes no result.

use std::sync::Arc;

use outcore_memory::{ExpertCache, ExpertRead, GuessedRead, Lookahead};
use outcore_ops::scalar::Choice;
use outcore_ops::{Backend, Error, Router};

use super::read_queue::{EndedGuess, ReadQueue, Urgency};
use super::router_copies::RouterCopies;
use crate::load::{Extent, WeightReader};
use crate::runtime::{IoPool, PIECE_BYTES};

/// In a small step, experts are read in pieces of this size. Threads then rearrange the first pieces while the disk reads
/// the last, and a wrong guess is soon out of the way.
const SMALL_PIECE_BYTES: usize = 320 << 10;
/// Guessed experts join the queue until it has this many bytes of them, which a fast disk takes some layers to read.
const BACKLOG_BYTES: usize = 12 << 20;
/// While a step waits for the disk, so many experts at a time trade places between VRAM and RAM. That is quicker than a read.
const TRADES_AT_ONCE: usize = 4;

/// What lasts from step to step.
pub(super) struct DiskExperts {
    pub lookahead: Lookahead,
    /// They are read before the first step, and dropped before a change of layout, which may have no room for them.
    pub routers: Option<RouterCopies>,
    /// The steps since one has made all trades that were worthwhile.
    pub steps_since_trades: usize,
}

/// One step's reads.
pub(super) struct ExpertReads<'a> {
    disk: &'a mut DiskExperts,
    reader: &'a WeightReader,
    backend: &'a dyn Backend,
    queue: ReadQueue<Extent>,
    tokens: usize,
    /// The layer last routed, and its chosen experts that have not been waited for.
    layer: usize,
    arriving: Vec<usize>,
    /// Whether the step has yet to trade experts between VRAM and RAM.
    trades: bool,
}

impl<'a> ExpertReads<'a> {
    pub fn new(
        disk: &'a mut DiskExperts,
        reader: &'a Arc<WeightReader>,
        backend: &'a Arc<dyn Backend>,
        io_pool: &IoPool,
        tokens: usize,
        trades: bool,
    ) -> Self {
        disk.lookahead.begin_step();
        disk.steps_since_trades += 1;
        let (own_reader, slabs) = (reader.clone(), backend.clone());
        let queue = ReadQueue::new(io_pool.clone(), reader.depth(), move |piece| own_reader.fill_piece(&*slabs, piece));
        Self { disk, reader, backend: &**backend, queue, tokens, layer: 0, arriving: Vec::new(), trades }
    }

    /// See [`outcore_ops::Host::load_routed_experts`].
    pub fn load_routed(&mut self, cache: &mut ExpertCache, layer: usize, choices: &[Choice]) {
        self.layer = layer;
        self.disk.lookahead.observe(cache, layer, choices);
        self.collect_guesses(cache);
        let experts = cache.layers()[layer].experts.clone();
        let is_chosen = |expert| choices.iter().any(|choice| experts.start + choice.expert as usize == expert);
        self.queue.settle_guesses(|expert| experts.contains(&expert).then(|| is_chosen(expert)));
        for read in cache.record_and_assign_slots(layer, choices) {
            self.enqueue(cache, read, Urgency::Needed);
        }
        self.arriving = self.queue.needed_experts();
        if self.is_small() {
            self.read_guesses(cache);
        } else {
            let guesses = self.disk.lookahead.whole_next_layer(cache, layer);
            guesses.into_iter().try_for_each(|guess| self.read_guess(cache, guess));
        }
        self.queue.start();
    }

    /// See [`outcore_ops::Host::look_ahead`].
    pub fn look_ahead(&mut self, cache: &mut ExpertCache, router_input: &[f32]) {
        self.collect_guesses(cache);
        let wants_work = self.read_guesses(cache);
        let DiskExperts { lookahead, routers: Some(routers), .. } = &mut *self.disk else { return };
        let can_guess = |layer| routers.can_guess(layer, router_input.len() / self.tokens);
        let layers = lookahead.layers_to_guess(cache, self.layer, wants_work, can_guess);
        for (&layer, choices) in layers.iter().zip(routers.guess(&layers, router_input)) {
            lookahead.guess(cache, self.layer, layer, &choices);
        }
        self.read_guesses(cache);
        self.queue.start();
    }

    pub fn is_arriving(&self, expert: usize) -> bool {
        self.arriving.contains(&expert)
    }

    /// PCIe has nothing to do while a step waits for the disk, so that is when experts trade places.
    pub fn await_arriving(&mut self, cache: &mut ExpertCache) -> Result<(), Error> {
        while self.trades && self.queue.lacks_needed() {
            let moves = cache.promote_some(TRADES_AT_ONCE, TRADES_AT_ONCE, |_| true);
            self.backend.copy(&moves)?.wait()?;
            cache.finish_promotions();
            if moves.len() < TRADES_AT_ONCE {
                self.trades = false;
                self.disk.steps_since_trades = 0;
            }
        }
        self.arriving.clear();
        self.queue.await_needed()
    }

    /// Comes after a step that has succeeded.
    pub fn finish(mut self, cache: &mut ExpertCache) {
        self.queue.stop();
        self.collect_guesses(cache);
    }

    fn is_small(&self) -> bool {
        self.tokens <= Router::GUESSED_TOKENS
    }

    fn enqueue(&mut self, cache: &ExpertCache, ExpertRead { expert, slot }: ExpertRead, urgency: Urgency) {
        let extents = Extent::of_expert(self.reader.model(), &cache.layers()[cache.layer_of(expert)], expert, slot);
        let piece_bytes = if self.is_small() { SMALL_PIECE_BYTES } else { PIECE_BYTES };
        self.queue.add(expert, urgency, self.reader.pieces(&extents, piece_bytes).collect());
    }

    fn collect_guesses(&mut self, cache: &mut ExpertCache) {
        for EndedGuess { expert, is_whole } in self.queue.take_ended_guesses() {
            if is_whole { cache.confirm_slot(expert) } else { cache.release_slot(expert) }
        }
    }

    /// Gives `None` if RAM has no slot to spare.
    fn read_guess(&mut self, cache: &mut ExpertCache, GuessedRead { expert, is_likely }: GuessedRead) -> Option<()> {
        let read = cache.reserve_slot(expert)?;
        self.enqueue(cache, read, if is_likely { Urgency::Likely } else { Urgency::Doubtful });
        Some(())
    }

    /// Fills the backlog with likely guesses, or gives an empty one a doubtful guess. Returns whether it wants more.
    fn read_guesses(&mut self, cache: &mut ExpertCache) -> bool {
        let most = BACKLOG_BYTES.div_ceil(cache.layers()[self.layer].bytes).max(2);
        for queued in self.queue.guesses()..most {
            let best = self.disk.lookahead.next_read(cache);
            let Some(guess) = best.filter(|guess| guess.is_likely || queued == 0) else { return true };
            if self.read_guess(cache, guess).is_none() {
                break;
            }
        }
        false
    }
}
