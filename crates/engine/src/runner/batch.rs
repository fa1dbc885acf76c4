//! A ragged batch: what each sequence gives to one step, and where its pages are.

use outcore_memory::PageId;
use outcore_ops::layout::PAGE;
use outcore_ops::{Capture, Draw, Inputs, Mask, Page, Place, Run};

use crate::error::Error;
use crate::kv::{KvCache, PageReader, PageTables, PlannedCapture};
use crate::model::Model;
use crate::runtime::IoPool;

/// The tokens whose inputs one thread fills at a time. Fewer are not worth waking a thread for.
const TOKENS_A_TASK: usize = 64;

/// One sequence's part of a step.
pub(crate) struct SequenceInput<'a> {
    /// The ids before its own. A table of n-grams is looked up by the last few.
    pub earlier: &'a [u32],
    pub ids: &'a [u32],
    /// The ids that later steps will take, as far as they are known.
    pub later: &'a [u32],
    /// The position of the first id.
    pub start: usize,
    /// How many of the last ids give logits.
    pub outputs: usize,
    /// They have reserved the pages for the ids.
    pub pages: &'a mut PageTables,
    /// An index into [`crate::Options::adapters`].
    pub adapter: Option<usize>,
    /// How many of the last ids are drafts. See [`Run::tentative`].
    pub tentative: usize,
    pub mask: Mask<'a>,
    /// The graph's input, if that does not follow from the ids.
    pub embeddings: Option<&'a [f32]>,
    pub capture: Option<&'a mut PlannedCapture>,
    /// See [`Run::draws`].
    pub draws: &'a [Draw],
}

impl<'a> SequenceInput<'a> {
    pub fn new(
        earlier: &'a [u32],
        ids: &'a [u32],
        start: usize,
        outputs: usize,
        pages: &'a mut PageTables,
        adapter: Option<usize>,
    ) -> Self {
        Self {
            earlier,
            ids,
            later: &[],
            start,
            outputs,
            pages,
            adapter,
            tentative: 0,
            mask: Mask::Causal,
            embeddings: None,
            capture: None,
            draws: &[],
        }
    }

    /// The ids before one of its own, from the nearest.
    fn before(&self, index: usize) -> impl Iterator<Item = u32> + Clone {
        self.earlier.iter().chain(&self.ids[..index]).rev().copied()
    }
}

/// Where one sequence's pages are.
struct Located {
    kv: Vec<Page>,
    state: Vec<Place>,
    capture: Vec<Place>,
}

/// It holds until pages next move. Any model on the same device whose pages have the same layout can run it.
pub(crate) struct Batch<'a> {
    pub(super) inputs: &'a [SequenceInput<'a>],
    located: Vec<Located>,
    pub(super) reader: PageReader,
    /// See [`Self::seeing_only_earlier`].
    sees_only_earlier: bool,
}

impl<'a> Batch<'a> {
    /// The cache must have prepared the pages that the inputs write to.
    pub(super) fn new(inputs: &'a [SequenceInput<'a>], kv: &mut KvCache) -> Result<Self, Error> {
        let reader = kv.reader()?;
        let in_memory = |&id: &PageId| kv.pool.page(id).place().expect("a state is in memory");
        let locate = |SequenceInput { pages, capture, .. }: &SequenceInput| Located {
            capture: capture.iter().flat_map(|it| it.table.pages()).map(in_memory).collect(),
            kv: pages.kv.pages().iter().map(|&id| kv.pool.page(id)).collect(),
            state: pages.state.pages().iter().map(in_memory).collect(),
        };
        Ok(Self { inputs, located: inputs.iter().map(locate).collect(), reader, sees_only_earlier: false })
    }

    /// For a graph that appends no KV: each token turns as its own position does, and attends as the one before it would.
    /// No input may start at position 0.
    pub fn seeing_only_earlier(mut self) -> Self {
        for (input, pages) in self.inputs.iter().zip(&mut self.located) {
            pages.kv.truncate((input.start + input.ids.len() - 1).div_ceil(PAGE));
        }
        Self { sees_only_earlier: true, ..self }
    }

    pub fn tokens(&self) -> usize {
        self.inputs.iter().map(|input| input.ids.len()).sum()
    }

    pub(super) fn sequences(&self) -> usize {
        self.inputs.len()
    }

    pub(super) fn longest_run(&self) -> usize {
        self.inputs.iter().map(|input| input.ids.len()).max().unwrap_or(0)
    }

    pub(super) fn only_decodes(&self) -> bool {
        self.inputs.iter().all(|input| input.outputs == input.ids.len() || input.tentative > 0)
    }

    /// Whether kernels cannot address some of its pages.
    pub fn has_spilled_pages(&self) -> bool {
        self.located.iter().flat_map(|pages| &pages.kv).any(|page| page.place().is_none())
    }

    pub(super) fn runs(&self) -> Vec<Run<'_>> {
        let inputs = self.inputs.iter().zip(&self.located);
        let runs = inputs.map(|(input, Located { kv, state, capture })| Run {
            start: input.start - usize::from(self.sees_only_earlier),
            tokens: input.ids.len(),
            outputs: input.outputs,
            tentative: input.tentative,
            mask: input.mask,
            pages: kv,
            state,
            capture: input.capture.as_ref().map(|it| Capture { tokens: it.position - input.start, state: capture }),
            draws: input.draws,
        });
        runs.collect()
    }

    /// Reads each token's embedding from the model's file, and computes its rotations.
    pub(super) fn fill(&self, model: &Model, rows: Inputs, io_pool: &IoPool, threads: usize) -> Result<(), Error> {
        let width = model.graph.input_width();
        let tokens = self.inputs.iter().flat_map(|input| (0..input.ids.len()).map(move |index| (input, index)));
        let mut tokens: Vec<_> = tokens.zip(rows.by_token(&model.graph)).collect();
        let tasks = tokens.chunks_mut(TOKENS_A_TASK);
        let threads = threads.min(tasks.len());
        io_pool.share(
            threads,
            tasks,
            |task| {
                for ((input, index), Inputs { embeddings: embedding, rotations }) in task {
                    match input.embeddings {
                        Some(given) => embedding.copy_from_slice(&given[*index * width..][..width]),
                        None => model.input(input.ids[*index], input.before(*index), input.adapter, embedding)?,
                    }
                    model.graph.rotations(input.start + *index, rotations);
                }
                Ok(())
            },
            &mut || Ok(()),
        )
    }
}
