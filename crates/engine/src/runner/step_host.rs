//! The engine's side of one step: it reads from disk what the back end asks for, and computes and times the CPU's share.

use std::collections::BTreeSet;
use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::time::Instant;

use outcore_cpu::CpuShare;
use outcore_memory::{CpuWork, ExpertCache, MissSplit, Rates, route_kv};
use outcore_ops::kv_chunks::AttentionTask;
use outcore_ops::scalar::Choice;
use outcore_ops::{
    Backend, Error, ExpertTable, ExpertTask, Graph, Host, KvRoute, MatrixId, OffloadedKv, Page, RowTask,
};

use super::disk_experts::ExpertReads;
use super::layer_permits::LayerPermits;
use super::link::Link;
use crate::kv::PageReader;
use crate::load::{Extent, WeightReader};
use crate::runtime::{IoPool, Ticket};

/// How much one layer counts in the CPU's rate of attending.
const ATTENTION_RATE_WEIGHT: f64 = 1.0 / 32.0;
const HAS_SHARE: &str = "a plan that gives the CPU a share has threads for it";

/// The dense rows that the CPU has computed in some steps, and its time for them.
#[derive(Default)]
pub(super) struct RowTimes {
    pub steps: usize,
    pub bytes: f64,
    pub seconds: f64,
}

/// One product's rows on their way from disk.
pub(super) struct Reading {
    first_matrix: MatrixId,
    ticket: Ticket<Result<(), Error>>,
}

/// What a back end calls during one step.
pub(super) struct StepHost<'a> {
    pub miss_split: &'a mut Option<MissSplit>,
    pub row_times: RowTimes,
    pub experts: &'a mut ExpertCache,
    /// Set if experts may be on disk.
    pub expert_reads: Option<ExpertReads<'a>>,
    pub cpu_share: &'a mut Option<CpuShare>,
    pub reader: &'a Arc<WeightReader>,
    pub backend: &'a Arc<dyn Backend>,
    pub io_pool: &'a IoPool,
    /// The rows on disk that the step has yet to start on, from the last product's.
    pub unread: Vec<Arc<[Extent]>>,
    pub reading: Option<Reading>,
    pub pages: &'a PageReader,
    pub rates: &'a Rates,
    pub attention_rate: &'a mut Option<f64>,
    pub permits: Option<&'a LayerPermits>,
    /// To each of the graph's peers.
    pub links: Vec<Link>,
}

impl StepHost<'_> {
    /// Dense rows are read from disk a product ahead, into two staging buffers by turns.
    pub fn read_ahead(&mut self) {
        self.reading = self.unread.pop().map(|extents| {
            let reader = self.reader.clone();
            let backend = self.backend.clone();
            Reading {
                first_matrix: extents[0].matrix,
                ticket: self.io_pool.spawn(move || reader.fill(&*backend, &extents, &mut |_, _| Continue(()))),
            }
        });
    }
}

impl Host for StepHost<'_> {
    fn expert_table(&self) -> &ExpertTable {
        self.experts.expert_table()
    }

    fn is_sliced(&self) -> bool {
        self.permits.is_some()
    }

    fn between_layers(&mut self) {
        self.permits.into_iter().for_each(LayerPermits::use_one);
    }

    fn read_rows(&mut self, matrix: MatrixId) -> Result<(), Error> {
        // A later matrix of a product finds it done.
        let Some(reading) = self.reading.take_if(|reading| reading.first_matrix == matrix) else { return Ok(()) };
        reading.ticket.wait()?;
        // The product before has finished, so the one after may have its staging buffer.
        self.read_ahead();
        Ok(())
    }

    fn load_routed_experts(&mut self, layer: usize, choices: &[Choice]) {
        match &mut self.expert_reads {
            Some(reads) => reads.load_routed(self.experts, layer, choices),
            None => assert!(self.experts.record_and_assign_slots(layer, choices).is_empty(), "no expert is on disk"),
        }
    }

    fn is_arriving(&self, expert: usize) -> bool {
        self.expert_reads.as_ref().is_some_and(|reads| reads.is_arriving(expert))
    }

    fn await_experts(&mut self) -> Result<(), Error> {
        self.expert_reads.as_mut().map_or(Ok(()), |reads| reads.await_arriving(self.experts))
    }

    fn look_ahead(&mut self, router_input: &[f32]) {
        self.expert_reads.iter_mut().for_each(|reads| reads.look_ahead(self.experts, router_input));
    }

    fn claimed(&mut self, layer: usize, victim: usize, expert: usize) {
        self.experts.claim(layer, victim, expert);
    }

    fn compute_experts(&mut self, graph: &Graph, task: ExpertTask) {
        let experts: BTreeSet<usize> = task.assignments.iter().map(|it| it.expert).collect();
        let work =
            CpuWork { bytes: task.layer.bytes, experts: experts.len(), slots: task.assignments.len(), seconds: 0.0 };
        let started = Instant::now();
        self.cpu_share.as_mut().expect(HAS_SHARE).compute_experts(graph, task);
        if let Some(split) = self.miss_split {
            split.observe_cpu(CpuWork { seconds: started.elapsed().as_secs_f64(), ..work });
        }
    }

    fn compute_rows(&mut self, graph: &Graph, task: RowTask) -> &[f32] {
        self.row_times.bytes += task.strips.iter().map(|strips| strips.weights.len() as f64).sum::<f64>();
        let started = Instant::now();
        let results = self.cpu_share.as_mut().expect(HAS_SHARE).compute_rows(graph, task);
        self.row_times.seconds += started.elapsed().as_secs_f64();
        results
    }

    fn read_kv(&mut self, offset: usize, pages: Vec<(Page, &mut [u8])>) -> Result<(), Error> {
        self.pages.read_parts(self.io_pool, offset, pages)
    }

    fn send(&mut self, peer: usize, rows: &[u8]) -> Result<(), Error> {
        self.links[peer].send(rows, self.io_pool)
    }

    fn receive(&mut self, peer: usize, rows: &mut [u8]) -> Result<(), Error> {
        self.links[peer].receive(rows, self.io_pool)
    }

    fn route_kv(&self, kv: &OffloadedKv) -> KvRoute {
        route_kv(kv, self.rates, *self.attention_rate)
    }

    fn attend(&mut self, task: AttentionTask) {
        let pages: usize = task.parts.iter().map(|part| part.pages.len()).sum();
        let bytes = (pages * task.layer.bytes()) as f64;
        let started = Instant::now();
        self.cpu_share.as_mut().expect(HAS_SHARE).attend(task);
        let rate = bytes / started.elapsed().as_secs_f64();
        *self.attention_rate =
            Some(self.attention_rate.map_or(rate, |known| known + (rate - known) * ATTENTION_RATE_WEIGHT));
    }
}
