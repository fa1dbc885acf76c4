//! Moves weights between tiers, before steps and during them, as `memory` decides.

use std::ops::ControlFlow::Continue;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use outcore_cpu::Helper;
use outcore_memory::{ExpertCache, Layout, Phase, Uses};
use outcore_ops::history::HistoryTask;
use outcore_ops::scalar::Choice;
use outcore_ops::{
    Attention, Backend, Directory, Error, Graph, Host, MatrixId, Misses, Move, Path, Rows, Run, SpillSlot, Task, Writer,
};

use crate::Rates;
use crate::context::Spill;
use crate::gate::Gate;
use crate::loader::{Extent, Reader};

/// Experts that may trade places between VRAM and RAM before one step, which waits for them.
const TRADES: usize = 64;
/// The share of a step's time for which uploads in the background may keep the link busy.
const UPLOAD_SHARE: f64 = 0.6;
/// How much one layer counts in the CPU's rate of attending.
const ATTENDING_WEIGHT: f64 = 1.0 / 32.0;
const HELPED: &str = "a plan that gives the CPU a share has a helper";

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
    rates: Rates,
    /// The bytes a second at which the CPU has attended lately.
    attending: Option<f64>,
    last_step: Duration,
}

struct Streamed {
    extents: Vec<Extent>,
    /// Whether a step without logits leaves it out.
    for_logits: bool,
}

impl Tiers {
    /// The layout must have been loaded.
    pub fn new(layout: Layout, reader: Reader, writer: Box<dyn Writer>, helper: Option<Helper>, rates: Rates) -> Self {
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
        let (lent, bound, attending, last_step) = (prefill.is_some(), false, None, Duration::ZERO);
        Self {
            decode,
            prefill,
            refill,
            cache,
            lent,
            bound,
            helper,
            reader,
            writer,
            streamed,
            rates,
            attending,
            last_step,
        }
    }

    /// Lets go of slabs that have been released, and takes up those that have been made in their place.
    pub fn renew(&mut self, backend: &dyn Backend) {
        (self.writer, self.bound) = (backend.writer(), false);
    }

    /// The experts' recent uses, if each has a home.
    pub fn scores(&self) -> Option<Vec<f32>> {
        self.cache.has_homes().then(|| self.cache.directory().scores.clone())
    }

    /// Fills the experts' slots of VRAM from homes that an earlier layout has left.
    pub fn inherit(&mut self, backend: &mut dyn Backend, scores: &[f32]) -> Result<(), Error> {
        let moves = self.cache.inherit(scores);
        self.finish(backend, &moves)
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
                let bytes = self.last_step.as_secs_f64() * UPLOAD_SHARE * self.rates.link.unwrap_or(0.0);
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
    pub fn step<'a>(
        &mut self,
        backend: &'a mut dyn Backend,
        runs: &[Run],
        spill: &Spill,
        gate: Option<&Gate>,
    ) -> Result<&'a [f32], Error> {
        let Self { cache, helper, reader, writer, streamed, rates, attending, .. } = self;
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
                let read_all = move || wanted.iter().zip(permits).try_for_each(read).is_ok();
                thread::Builder::new().spawn_scoped(scope, read_all).map_err(Error::NoThread)?;
            }
            backend.step(
                runs,
                &mut Services { cache, helper, reader, writer, wanted, free, filled, spill, rates, attending, gate },
            )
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
    spill: &'a Spill,
    rates: &'a Rates,
    attending: &'a mut Option<f64>,
    gate: Option<&'a Gate>,
}

impl Host for Services<'_> {
    fn directory(&self) -> &Directory {
        self.cache.directory()
    }

    fn is_sliced(&self) -> bool {
        self.gate.is_some()
    }

    fn between_layers(&mut self) {
        self.gate.into_iter().for_each(Gate::pass);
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
        self.helper.as_mut().expect(HELPED).compute(graph, task)
    }

    fn supply_history(&mut self, layer: &Attention, pages: Vec<(SpillSlot, &mut [u8])>) -> Result<(), Error> {
        self.spill.read_parts(layer.offset, pages)
    }

    fn history_share(&self, bytes: usize) -> usize {
        self.rates.history_share(bytes as f64, *self.attending) as usize
    }

    fn attend(&mut self, task: HistoryTask) {
        let (pages, started) = (task.parts.iter().map(|(_, pages)| pages.len()).sum::<usize>(), Instant::now());
        let bytes = (pages * task.layer.bytes()) as f64;
        self.helper.as_mut().expect(HELPED).attend(task);
        let rate = bytes / started.elapsed().as_secs_f64();
        *self.attending = Some(self.attending.map_or(rate, |known| known + (rate - known) * ATTENDING_WEIGHT));
    }
}
