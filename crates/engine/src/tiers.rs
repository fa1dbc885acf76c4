//! Moves weights between tiers, before steps and during them, as `memory` decides.

use std::ops::ControlFlow::Continue;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use outcore_cpu::Helper;
use outcore_memory::{ExpertCache, Layout, Phase, Uses};
use outcore_ops::scalar::Choice;
use outcore_ops::{Backend, Directory, Error, Graph, Host, MatrixId, Misses, Move, Path, Rows, Run, Task, Writer};

use crate::loader::{Extent, Reader};

/// Experts that may trade places between VRAM and RAM before one step, which waits for them.
const TRADES: usize = 64;
/// The share of a step's time for which uploads in the background may keep the link busy.
const UPLOAD_SHARE: f64 = 0.6;

pub(crate) struct Tiers {
    decode: Phase,
    prefill: Option<Phase>,
    refill: Vec<Move>,
    cache: ExpertCache,
    /// Whether the loan is out, and whether the phase that goes with that is bound.
    lent: bool,
    bound: bool,
    helper: Option<Helper>,
    reader: Reader,
    writer: Box<dyn Writer>,
    /// The products whose ends are on disk, in order.
    streamed: Vec<Streamed>,
    link: f64,
    last_step: Duration,
}

struct Streamed {
    extents: Vec<Extent>,
    /// Whether a step without logits leaves it out.
    for_logits: bool,
}

impl Tiers {
    /// The layout must have been loaded. `link` is in bytes a second.
    pub fn new(layout: Layout, reader: Reader, writer: Box<dyn Writer>, helper: Option<Helper>, link: f64) -> Self {
        let Layout { decode, prefill, refill, experts: cache, .. } = layout;
        let (graph, mut streamed) = (&reader.model().graph, Vec::new());
        for product in graph.products() {
            let runs = product
                .matrices
                .iter()
                .flat_map(|&id| decode.placement.matrices[id.0].iter().map(move |run| (id, run)));
            let extents: Vec<Extent> =
                runs.filter(|(_, run)| run.path == Path::Supplied).map(|(id, run)| Extent::of_run(id, run)).collect();
            let for_logits = graph.shape(product.input).rows == Rows::Outputs;
            streamed.extend((!extents.is_empty()).then_some(Streamed { extents, for_logits }));
        }
        let (lent, last_step) = (prefill.is_some(), Duration::ZERO);
        Self { decode, prefill, refill, cache, lent, bound: false, helper, reader, writer, streamed, link, last_step }
    }

    /// The bytes of the experts that steps have chosen since the last call, if they are counted.
    pub fn take_uses(&mut self) -> Option<Uses> {
        Some(self.cache.take_uses()).filter(|_| self.decode.placement.misses != Misses::None)
    }

    /// Binds the phase for a step of `tokens`, and makes the moves that come before it.
    pub fn prepare(&mut self, backend: &mut dyn Backend, tokens: usize) -> Result<(), Error> {
        self.finish(backend, &[])?;
        let large = tokens > self.decode.limits.tokens;
        if large != self.lent {
            (self.lent, self.bound) = (large, false);
            let moves = if large {
                self.cache.lend()
            } else {
                // The room comes back to the experts that the end of the prompt chose most.
                self.cache.reclaim();
                [self.refill.clone(), self.cache.promote(0)].concat()
            };
            self.finish(backend, &moves)?;
        }
        let Phase { limits, placement } = self.prefill.as_ref().filter(|_| large).unwrap_or(&self.decode);
        if !self.bound {
            backend.bind(self.reader.model().graph.clone(), *limits, placement.clone())?;
            self.bound = true;
        }
        self.cache.age(tokens);
        match placement.misses {
            Misses::Fetch => self.cache.offer_victims(tokens),
            Misses::InPlace | Misses::Cpu if !large && placement.experts_supplied => {
                let moves = self.cache.promote(TRADES);
                self.finish(backend, &moves)?;
            }
            Misses::InPlace | Misses::Cpu if !large => {
                let bytes = self.last_step.as_secs_f64() * UPLOAD_SHARE * self.link;
                backend.start_moves(&self.cache.promote((bytes as usize / self.cache.bytes_of_each()).max(1)))?;
            }
            Misses::None | Misses::InPlace | Misses::Cpu => {}
        }
        Ok(())
    }

    /// Makes these moves, and waits for them and all before.
    fn finish(&mut self, backend: &mut dyn Backend, moves: &[Move]) -> Result<(), Error> {
        backend.start_moves(moves)?;
        backend.start_moves(&[])?;
        self.cache.arrive();
        Ok(())
    }

    /// Runs the step that was prepared. Dense rows are read from disk on a thread of their own, a product ahead.
    pub fn step<'a>(&mut self, backend: &'a mut dyn Backend, runs: &[Run]) -> Result<&'a [f32], Error> {
        let Self { cache, helper, reader, writer, streamed, .. } = self;
        let (reader, writer, started) = (&*reader, &**writer, Instant::now());
        let gives_logits = runs.iter().any(|run| run.outputs > 0);
        let wanted = streamed.iter().filter(|product| gives_logits || !product.for_logits);
        let wanted: Vec<&[Extent]> = wanted.map(|product| &product.extents[..]).collect();
        let logits = thread::scope(|scope| {
            let ((free, freed), (fill, filled)) = (mpsc::channel(), mpsc::channel());
            let wanted = &wanted[..];
            if !wanted.is_empty() {
                // The first bay is free from the start. This ends when the step drops its end of the channel.
                let permits = [()].into_iter().chain(freed);
                let read = move |(extents, ()): (&&[Extent], ())| {
                    fill.send(reader.fill(writer, extents, &mut |_, _| Continue(())))
                };
                scope.spawn(move || wanted.iter().zip(permits).try_for_each(read).is_ok());
            }
            backend.step(runs, &mut Services { cache, helper, reader, writer, wanted, free, filled })
        });
        self.last_step = started.elapsed();
        logits
    }
}

/// The host of one step.
struct Services<'a> {
    cache: &'a mut ExpertCache,
    helper: &'a mut Option<Helper>,
    reader: &'a Reader,
    writer: &'a dyn Writer,
    /// The products on disk that the step has yet to ask for.
    wanted: &'a [&'a [Extent]],
    free: Sender<()>,
    filled: Receiver<Result<(), Error>>,
}

impl Host for Services<'_> {
    fn directory(&self) -> &Directory {
        self.cache.directory()
    }

    fn supply(&mut self, matrix: MatrixId) -> Result<(), Error> {
        // A later matrix of a product finds it done.
        if self.wanted.first().is_none_or(|extents| extents[0].matrix != matrix) {
            return Ok(());
        }
        self.wanted = &self.wanted[1..];
        // The product before has finished, so the one after may have its bay.
        self.free.send(()).ok();
        self.filled.recv().expect("the reader answers for each product")
    }

    fn routed(&mut self, layer: usize, choices: &[Choice]) -> Result<(), Error> {
        let missing = self.cache.observe(layer, choices);
        if missing.is_empty() {
            return Ok(());
        }
        let extents = |&(expert, slot): &(usize, _)| {
            Extent::of_expert(self.reader.model(), &self.cache.layers()[layer], expert, vec![slot])
        };
        let extents: Vec<Extent> = missing.iter().flat_map(extents).collect();
        self.reader
            .fill(self.writer, &extents, &mut |_, _| Continue(()))
            .inspect_err(|_| self.cache.forget(layer, &missing))
    }

    fn claimed(&mut self, victim: usize, expert: usize) {
        self.cache.claim(victim, expert);
    }

    fn compute(&mut self, graph: &Graph, task: Task) -> &[f32] {
        self.helper.as_mut().expect("a plan that gives the CPU a share has a helper").compute(graph, task)
    }
}
