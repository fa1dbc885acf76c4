//! Chooses the model that drafts, if the drafter has weights, and plans it as a second runner in the target's runtime.

use std::sync::Arc;

use outcore_formats::{BlockType, ModelFile};
use outcore_memory::{Account, Bytes, Plan};
use outcore_models::{DraftBlock, DrafterFile, HiddenDrafter, LayerDrafter};
use outcore_ops::layout::PAGE;
use outcore_ops::{Graph, Op, Value};
use outcore_text::Tokenizer;

use super::output_matrix::{self, Output};
use crate::error::{Error, cause_of};
use crate::load::{PlanInputs, tokenizer_bytes};
use crate::model::Model;
use crate::options::{Draft, Options};
use crate::runner::ModelRunner;
use crate::runtime::Share;

/// The most tokens in a draft model's step, unless there are more sequences.
const DRAFT_UBATCH: usize = 256;
/// A draft model's KV takes at most one part in this many of memory, or else room for so many positions.
const KV_SHARE: usize = 16;
const LEAST_POSITIONS: usize = 1024;
/// In VRAM, that KV takes at most one part in this many of what its weights take.
const VRAM_KV_SHARE: usize = 3;
/// Where a driver pins only some RAM, a draft model takes at most one part in this many of that, if it can.
const PINNED_SHARE: u64 = 4;
/// A draft model catches up with a sequence once it is this many tokens behind, if it has had no reason to before.
pub(super) const MOST_BEHIND: usize = 64;
/// One that takes the target's states makes no guess after so many tokens that the target has yet to compute.
pub(super) const MOST_PENDING: usize = 16;

#[derive(Clone)]
pub(crate) enum DraftKind {
    /// A smaller model with the same vocabulary.
    Separate,
    /// A 4-bit copy of the target, which reads and writes the target's pages.
    Copy,
    /// The target's multi-token block. See [`HiddenDrafter::takes_normed`].
    Mtp {
        takes_normed: bool,
    },
    /// Gemma 4's assistant, which reads the target's pages.
    Assistant,
    /// See [`LayerDrafter`] for these two.
    Eagle3 {
        token_map: Option<Arc<[u32]>>,
    },
    DFlash {
        token_map: Option<Arc<[u32]>>,
        block: Box<DraftBlock>,
    },
}

#[derive(Clone)]
pub(crate) struct DraftModel {
    kind: DraftKind,
    model: Model,
    /// The values of the target's graph that it takes for each token.
    target_states: Vec<Value>,
}

pub(crate) struct DraftRunner {
    pub kind: DraftKind,
    pub runner: ModelRunner,
}

fn refusal(cause: impl Into<String>, way: &str) -> Error {
    Error::Draft { cause: cause.into(), way: way.into() }
}

/// A drafter that was made for another model is an [`Error::Draft`].
fn unsuited(error: outcore_models::Error) -> Error {
    match error {
        outcore_models::Error::Mismatch(cause) => refusal(cause, "give --model-draft a drafter of this model"),
        other => other.into(),
    }
}

impl DraftModel {
    /// The draft model that the options ask for, if any. `target` must have its KV types and its adapters.
    pub fn choose(target: &Model, options: &Options) -> Result<Option<Self>, Error> {
        Ok(Some(match (options.draft, &options.draft_model) {
            (Draft::Off, _) | (Draft::Auto | Draft::Ngram, None) => return Ok(None),
            _ if !options.drafts() => return Ok(None),
            (draft @ (Draft::Auto | Draft::Mtp), Some(path)) => {
                let file = ModelFile::open(path)?;
                match DrafterFile::of(&file) {
                    Some(DrafterFile::Assistant) => Self::assistant(&file, target)?,
                    Some(DrafterFile::MultiToken) => Self::multi_token(&file, target, options)?,
                    Some(kind) => Self::over_layers(kind, &file, target, options)?,
                    None if draft == Draft::Mtp => Self::multi_token(&file, target, options)?,
                    None => {
                        let graph = outcore_models::build(&file)?;
                        let model = Model::new(file, graph).with_kv_types(options.kv_types())?;
                        check_vocabulary(target.tokenizer()?, &Tokenizer::load(&model.file)?)?;
                        Self::new(DraftKind::Separate, model)
                    }
                }
            }
            (draft, Some(_)) => {
                return Err(refusal(format!("--draft {draft} and --model-draft are two drafters"), "leave one out"));
            }
            (Draft::Copy, None) => Self::new(DraftKind::Copy, target.with_graph(Arc::new(four_bit(&target.graph)?))),
            (Draft::Mtp, None) => Self::multi_token(&target.file, target, options)?,
        }))
    }

    /// The multi-token block in `file`, which may be the target's.
    fn multi_token(file: &ModelFile, target: &Model, options: &Options) -> Result<Self, Error> {
        let Some(block) = outcore_models::multi_token(file, &target.file).map_err(unsuited)? else {
            return Err(match std::ptr::eq(file, &*target.file) {
                true => refusal("this model's file has no multi-token block", "use --draft ngram, or --model-draft"),
                false => refusal("the file of --model-draft has no multi-token block", "leave out --draft mtp"),
            });
        };
        let HiddenDrafter { file, graph, takes_normed } = block;
        let model = Model::new(file, graph).with_kv_types(options.kv_types())?;
        Ok(Self::after_last_layer(DraftKind::Mtp { takes_normed }, model, target))
    }

    fn assistant(file: &ModelFile, target: &Model) -> Result<Self, Error> {
        let assistant = outcore_models::assistant(file, &target.file, &target.graph).map_err(unsuited)?;
        Ok(Self::after_last_layer(DraftKind::Assistant, Model::new(assistant.file, assistant.graph), target))
    }

    /// One that takes the inputs of some of the target's layers.
    fn over_layers(kind: DrafterFile, file: &ModelFile, target: &Model, options: &Options) -> Result<Self, Error> {
        let LayerDrafter { file, graph, target_states, token_map, block } =
            outcore_models::layer_drafter(kind, file, &target.file, &target.graph).map_err(unsuited)?;
        let token_map = token_map.map(Arc::from);
        let kind = match block {
            None => DraftKind::Eagle3 { token_map },
            Some(block) => DraftKind::DFlash { token_map, block: Box::new(block) },
        };
        Ok(Self { kind, model: Model::new(file, graph).with_kv_types(options.kv_types())?, target_states })
    }

    /// One that takes the result of the target's last layer. A later selection of rows is an adapter's.
    fn after_last_layer(kind: DraftKind, model: Model, target: &Model) -> Self {
        let selected = |op: &Op| if let Op::SelectRows { input } = *op { Some(input) } else { None };
        Self { target_states: target.graph.ops.iter().filter_map(selected).take(1).collect(), ..Self::new(kind, model) }
    }

    /// One that takes nothing of the target's states.
    fn new(kind: DraftKind, model: Model) -> Self {
        Self { kind, model, target_states: Vec::new() }
    }

    /// What the target's graph must export.
    pub fn target_states(&self) -> &[Value] {
        &self.target_states
    }

    /// Leases memory for all its weights, before the target's: that one's lease is emptied, and it must plan again.
    pub fn plan(&self, target: &ModelRunner) -> Result<DraftRunner, Error> {
        target.lease.shrink_to(Share::default());
        let options = self.options(target);
        let graph = &self.model.graph;
        let weights = graph.weight_bytes();
        let early_pages = Plan::expects(0) / PAGE + graph.state.pages(graph.context);
        let inputs = PlanInputs {
            tokenizer: if matches!(self.kind, DraftKind::Separate) {
                tokenizer_bytes(&self.model)
            } else {
                Bytes::ZERO
            },
            requests: Bytes::ZERO,
            host_buffers: self.host_bytes(target),
            disk: target.inputs().disk,
            may_spill: false,
            expected: 0,
            vram_pages: Some((weights / VRAM_KV_SHARE / graph.page_bytes).clamp(1, early_pages)),
            ..PlanInputs::new(&target.runtime, &self.model, &options, self.outputs(&target.options))
        };
        let plan_with = |model: &Model, inputs| {
            let device = target.device.clone();
            let planned =
                ModelRunner::new(&target.runtime, device, target.limit, model.clone(), options.clone(), inputs);
            planned.ok().filter(|runner| runner.plan().overflow() == Bytes::ZERO)
        };
        let most_pinned = Bytes(target.lease.offer().pinned.0 / PINNED_SHARE);
        let forms = self.forms(target);
        let plan_any = |inputs| forms.iter().find_map(|model| plan_with(model, inputs));
        let Some(mut runner) = plan_any(PlanInputs { most_pinned, ..inputs }).or_else(|| plan_any(inputs)) else {
            let offer = target.lease.offer();
            let (flag, budget) = offer.vram.map_or(("--ram", offer.ram), |vram| ("--vram", vram));
            let weights = Bytes::of(weights);
            let cause =
                format!("the drafter's {weights} of weights and its working memory do not fit in {flag} {budget}");
            return Err(Error::DrafterTooLarge(cause));
        };
        runner.promise_context();
        runner.lease.serve(&target.lease, Account::Drafter);
        Ok(DraftRunner { kind: self.kind.clone(), runner })
    }

    /// The forms that it may take, from the quickest on.
    fn forms(&self, target: &ModelRunner) -> Vec<Model> {
        let output = match &self.kind {
            DraftKind::Copy => return vec![self.model.clone()],
            DraftKind::Separate | DraftKind::Mtp { .. } | DraftKind::Assistant => {
                Output { is_reduced: false, is_block: false }
            }
            DraftKind::Eagle3 { token_map } => Output { is_reduced: token_map.is_some(), is_block: false },
            DraftKind::DFlash { token_map, .. } => Output { is_reduced: token_map.is_some(), is_block: true },
        };
        output_matrix::forms(&self.model, output, target)
    }

    /// The target's options, with the context and the pool of the draft model.
    fn options(&self, target: &ModelRunner) -> Options {
        let graph = &self.model.graph;
        let parallel = target.options.parallel;
        let mut context = target.plan().context;
        let mut pages = 1;
        if !matches!(self.kind, DraftKind::Copy | DraftKind::Assistant) {
            let offer = target.lease.offer();
            let vram = offer.vram.filter(|_| !target.runtime.budgets_of(&target.device).vram_is_ram);
            let others = offer.accounts.iter().filter(|entry| entry.account == Account::OtherModels);
            let memory = (offer.ram + vram.unwrap_or_default()).saturating_sub(others.map(|entry| entry.bytes).sum());
            let share = memory.as_usize() / KV_SHARE / graph.page_bytes;
            let pages_for = |positions: usize| positions.div_ceil(PAGE) + 2 * graph.state.pages(positions);
            context = context.min(graph.context);
            pages = share.max(pages_for(LEAST_POSITIONS)).min(parallel * pages_for(context));
            context = context.min(pages * PAGE);
        }
        Options {
            context: Some(context),
            pages: Some(pages),
            ubatch: Some(Self::ubatch(&target.options)),
            ..target.options.clone()
        }
    }

    /// The most rows of logits in its step. A block has one for each guess, and one for the token before them.
    fn outputs(&self, target: &Options) -> usize {
        match &self.kind {
            DraftKind::DFlash { block, .. } => {
                let of_all = (target.parallel * block.size).min(target.outputs() + MOST_PENDING);
                of_all.max(2 * target.parallel)
            }
            _ => target.parallel,
        }
    }

    /// The RAM for the hidden states that it has yet to take, for a step's input, and for a row of the target's logits.
    fn host_bytes(&self, target: &ModelRunner) -> Bytes {
        if self.target_states.is_empty() {
            return Bytes::ZERO;
        }
        let Options { parallel, draft_max, .. } = target.options;
        let graph = &self.model.graph;
        // A vector may have twice the room that it uses.
        let kept = 2 * (MOST_BEHIND + 2) * target.model.graph.exported_width();
        let own = (draft_max + MOST_PENDING) * graph.exported_width();
        let input = (Self::ubatch(&target.options) + MOST_BEHIND) * graph.input_width();
        Bytes::of((parallel * (kept + own) + input + 3 * target.model.vocabulary()) * size_of::<f32>())
    }

    fn ubatch(target: &Options) -> usize {
        DRAFT_UBATCH.max(2 * target.parallel)
    }
}

impl DraftRunner {
    /// Says that the target's plan has failed for the drafter's sake.
    pub fn crowds_out(&self, error: &Error) -> Error {
        let Share { vram, ram, .. } = self.runner.lease.held();
        Error::DrafterTooLarge(format!(
            "the drafter takes {vram} of VRAM and {ram} of RAM, and with it {}",
            cause_of(error)
        ))
    }
}

/// Models of one family may pad their vocabularies differently, so only tokens that both have are compared.
fn check_vocabulary(own: &Tokenizer, other: &Tokenizer) -> Result<(), Error> {
    const MOST_PADDING: usize = 1024;
    let sizes = [own, other].map(Tokenizer::vocabulary_size);
    let differs = (0..sizes[0].min(sizes[1]) as u32).find(|&id| {
        let [own, other] = [own, other].map(|tokenizer| tokenizer.bytes(id));
        own != other && !own.is_empty() && !other.is_empty()
    });
    let cause = match differs {
        Some(id) => format!("its token {id} is {:?}, and the model's is {:?}", other.decode(&[id]), own.decode(&[id])),
        None if sizes[0].abs_diff(sizes[1]) > MOST_PADDING => {
            format!("it has {} tokens, and the model {}", sizes[1], sizes[0])
        }
        None => return Ok(()),
    };
    Err(refusal(
        format!("the draft model has another vocabulary: {cause}"),
        "give --model-draft a smaller model of the same family",
    ))
}

/// The matrix that gives the logits keeps 8 bits, since its errors decide most of the drafts that fail.
fn four_bit(graph: &Graph) -> Result<Graph, Error> {
    let (mut copy, is_wide) = (graph.clone(), |kind| matches!(kind, BlockType::F16 | BlockType::BF16));
    let bytes = |wide: bool| {
        let matrices = graph.matrices.iter().filter(|matrix| is_wide(matrix.kind) == wide);
        matrices.map(|matrix| matrix.stack_bytes()).sum::<usize>()
    };
    if bytes(true) < bytes(false) {
        let cause = "--draft self makes a 4-bit copy of F16 or BF16 weights, and most of this model's are neither";
        return Err(refusal(cause, "use --draft ngram, or --model-draft"));
    }
    for (op, shape) in graph.ops.iter().zip(&graph.values) {
        if let Op::MatMul { matrix, .. } = *op
            && is_wide(graph.matrices[matrix.0].kind)
        {
            let gives_logits = shape.rows == outcore_ops::Rows::Outputs;
            copy.matrices[matrix.0].kind = if gives_logits { BlockType::Q8_0 } else { BlockType::Q4_0 };
        }
    }
    Ok(copy)
}
