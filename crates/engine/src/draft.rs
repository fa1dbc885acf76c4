//! Chooses a drafter. One that has weights is a *guest*: a second model on the same device, inside the same budgets.

use std::fmt;
use std::ops::AddAssign;
use std::str::FromStr;
use std::sync::Arc;

use outcore_memory::Budgets;
use outcore_ops::layout::PAGE;
use outcore_ops::{Graph, Norm, Op};

use crate::device::Processor;
use crate::executor::Executor;
use crate::planning::Terms;
use crate::{Account, BlockType, Bytes, Error, Model, Options, Plan, Progress, Rates, Setup, Tier, Tokenizer};

/// The most tokens in a guest's step, unless there are more sequences.
const GUEST_UBATCH: usize = 256;
/// A guest's context takes at most one part in this many of memory, or else room for so many positions.
const CONTEXT_SHARE: usize = 16;
const LEAST_POSITIONS: usize = 1024;
/// A guest catches up with a sequence once it is this many tokens behind, if it has had no reason to before.
pub(crate) const MOST_BEHIND: usize = 64;

/// What guesses tokens, so that one step can check several. None changes a bit of the output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Draft {
    /// [`Options::draft_model`] if there is one, and otherwise `Ngram`.
    #[default]
    Auto,
    Off,
    /// What followed the last few tokens earlier in the sequence.
    Ngram,
    /// `self`: a 4-bit copy of a 16-bit model, which is made at load.
    Copy,
    /// The multi-token block in the model's file.
    Mtp,
}

impl FromStr for Draft {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = |draft: &Self| draft.to_string().eq_ignore_ascii_case(text.trim());
        let draft = [Self::Auto, Self::Off, Self::Ngram, Self::Copy, Self::Mtp].into_iter().find(named);
        draft.ok_or_else(|| Error::option("--draft", format!("`{text}`"), "auto, off, ngram, self or mtp"))
    }
}

impl fmt::Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Off => "off",
            Self::Ngram => "ngram",
            Self::Copy => "self",
            Self::Mtp => "mtp",
        })
    }
}

/// What drafts have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Speculation {
    /// The drafts that steps checked, and those that were right.
    pub drafted: usize,
    pub accepted: usize,
    /// The steps that gave a request tokens after its first.
    pub passes: usize,
}

impl AddAssign for Speculation {
    fn add_assign(&mut self, more: Self) {
        self.drafted += more.drafted;
        self.accepted += more.accepted;
        self.passes += more.passes;
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Role {
    Model,
    /// It reads and writes its host's pages.
    Copy,
    /// With the norms of its input's halves.
    Mtp([Norm; 2]),
}

pub(crate) struct Guest {
    pub role: Role,
    model: Model,
    planned: Option<(Options, Terms, Plan)>,
}

fn refusal(cause: impl Into<String>, way: &str) -> Error {
    Error::Draft { cause: cause.into(), way: way.into() }
}

impl Guest {
    /// The one that the options ask for, if any. `host` must have its KV types and its adapters.
    pub fn choose(host: &Model, options: &Options) -> Result<Option<Self>, Error> {
        let (role, model) = match (options.draft, &options.draft_model) {
            (Draft::Off, _) | (Draft::Auto | Draft::Ngram, None) => return Ok(None),
            _ if !options.drafts() => return Ok(None),
            (Draft::Auto, Some(path)) => {
                let model = Model::open(path)?.with_kv_types(options.kv_types())?;
                check_vocabulary(host.tokenizer()?, &Tokenizer::load(&model.file)?)?;
                (Role::Model, model)
            }
            (draft, Some(_)) => {
                return Err(refusal(format!("--draft {draft} and --model-draft are two drafters"), "leave one out"));
            }
            (Draft::Copy, None) => (Role::Copy, host.with_graph(Arc::new(four_bit(&host.graph)?))),
            (Draft::Mtp, None) => {
                let missing =
                    || refusal("this model's file has no multi-token block", "use --draft ngram, or --model-draft");
                let block = outcore_models::multi_token(&host.file)?.ok_or_else(missing)?;
                let model = host.with_graph(Arc::new(block.graph)).with_kv_types(options.kv_types())?;
                (Role::Mtp(block.norms), model.without_adapters())
            }
        };
        Ok(Some(Self { role, model, planned: None }))
    }

    /// Finds the least VRAM that holds all its weights, and returns what it then takes of VRAM and of RAM.
    pub fn plan(
        &mut self,
        host: &Options,
        processor: &mut Processor,
        terms: Terms,
        context: usize,
    ) -> Result<[Bytes; 2], Error> {
        let (graph, budgets) = (&self.model.graph, terms.budgets);
        let memory = budgets.ram + budgets.vram.filter(|_| !budgets.vram_is_ram).unwrap_or_default();
        let pages_for = |positions: usize| positions.div_ceil(PAGE) + 2 * graph.state.pages(positions);
        let (context, pages) = match self.role {
            Role::Copy => (context, 1),
            Role::Model | Role::Mtp(_) => {
                let (context, share) =
                    (context.min(graph.context), memory.as_usize() / CONTEXT_SHARE / graph.page_bytes);
                let pages = share.max(pages_for(LEAST_POSITIONS)).min(host.parallel * pages_for(context));
                (context.min(pages * PAGE), pages)
            }
        };
        // The host keeps the hidden states that the block has yet to take.
        let rows =
            host.ubatch.unwrap_or(Plan::LARGEST_UBATCH).min(host.parallel * context) + 2 * MOST_BEHIND * host.parallel;
        let own = match self.role {
            Role::Model => crate::planning::tokenizer_bytes(&self.model),
            Role::Copy => Bytes::ZERO,
            Role::Mtp(_) => Bytes::of((rows + 2 * GUEST_UBATCH) * graph.embedding.width * size_of::<f32>()),
        };
        let ubatch = Some(GUEST_UBATCH.max(host.parallel));
        let (context, pages, draft, refuse_after) = (Some(context), Some(pages), Draft::Off, [None; 2]);
        let options = Options { context, pages, ubatch, draft, refuse_after, lose_device_after: None, ..host.clone() };

        let weights = Bytes::of(graph.matrices.iter().map(|matrix| matrix.stack_bytes()).sum());
        let sizes = std::iter::successors(Some(weights), |size| Some(Bytes(size.0 + size.0 / 32) + Bytes::mib(1)));
        let sizes: Vec<Option<Bytes>> = match budgets.vram {
            Some(most) => sizes.take_while(|&size| size < most).map(Some).collect(),
            None => vec![None],
        };
        let attempt = |vram: Option<Bytes>| {
            let budgets = Budgets { vram, disk: Bytes::ZERO, ..budgets };
            let (rates, drafter, outputs) = (Rates::default(), [Bytes::ZERO; 2], host.parallel);
            let terms = Terms {
                budgets,
                rates,
                expected: 0,
                backed: 0,
                outputs,
                first: None,
                drafter,
                guest: Some(own),
                ..terms
            };
            let plan = terms.plan(&self.model, &options, processor).ok()?;
            (plan.overflow() == Bytes::ZERO).then_some((terms, plan))
        };
        let Some((mut terms, plan)) = sizes.into_iter().find_map(attempt) else {
            let (flag, budget) = budgets.vram.map_or(("--ram", budgets.ram), |vram| ("--vram", vram));
            let cause =
                format!("the drafter's {weights} of weights and its working memory do not fit in {flag} {budget}");
            return Err(Error::DrafterTooLarge(cause));
        };
        let held = |tier| {
            let own = plan.accounts.iter().filter(|entry| entry.tier == tier && entry.account != Account::SharedVram);
            own.map(|entry| entry.bytes).sum()
        };
        let taken = [terms.budgets.vram.unwrap_or_default(), held(Tier::Ram)];
        terms.budgets.ram = plan.bytes.ram;
        self.planned = Some((Options { vram: terms.budgets.vram, ..options }, terms, plan));
        Ok(taken)
    }

    /// Says that a host's plan has failed for the drafter's sake.
    pub fn crowds_out(error: Error, [vram, ram]: [Bytes; 2]) -> Error {
        let cause = crate::device::cause_of(&error);
        let cause = format!("the drafter takes {vram} of VRAM and {ram} of RAM, and with it {cause}");
        Error::DrafterTooLarge(cause)
    }

    pub fn load(self, host: &Executor, progress: Progress) -> Result<Executor, Error> {
        let (options, terms, mut plan) = self.planned.expect("a setup has planned for its guest");
        // Its pages are cached beside the host's, unless those need the disk's whole budget to spill to.
        if host.setup.plan.bytes.disk == Bytes::ZERO && !matches!(self.role, Role::Copy) {
            plan.budgets.disk = host.setup.plan.budgets.disk;
        }
        let processor = host.setup.processor.sibling(&options, host.setup.threads)?;
        let mut setup = Setup::from_parts(self.model, options, processor, (terms, plan));
        match self.role {
            Role::Model => setup.recognize_weights(progress)?,
            Role::Copy | Role::Mtp(_) => setup.first_stamps.clone_from(&host.setup.first_stamps),
        }
        let mut guest = Executor::load_cold(setup, progress)?;
        if !matches!(self.role, Role::Copy) {
            guest.warm_up()?;
        }
        Ok(guest)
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
        if let Op::Project { matrix, .. } = *op
            && is_wide(graph.matrices[matrix.0].kind)
        {
            let gives_logits = shape.rows == outcore_ops::Rows::Outputs;
            copy.matrices[matrix.0].kind = if gives_logits { BlockType::Q8_0 } else { BlockType::Q4_0 };
        }
    }
    Ok(copy)
}
