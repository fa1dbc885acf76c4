//! Drafters that go on from a target model's last hidden state: multi-token blocks, and Gemma 4's assistant.

use std::fmt::Display;

use outcore_formats::{ModelFile, Tensor};
use outcore_ops::Graph;

use crate::Error;
use crate::architectures::{deepseek2, deepseek4, gemma4_assistant, glm4moe, glm5, nemotron_h, qwen4, qwen35};
use crate::blocks::{BlockInput, EMBEDDING, stream_count};
use crate::source::{Source, Used};

/// Builds a block's graph from its layer.
type BuildBlock = fn(&Source<'_>) -> Result<Graph, Error>;

/// By the value of `general.architecture`.
const BLOCKS: [(&str, BuildBlock, BlockInput); 9] = [
    ("qwen3next", qwen35::multi_token, BlockInput::Normed),
    ("qwen35", qwen35::multi_token, BlockInput::Normed),
    ("qwen35moe", qwen35::multi_token, BlockInput::Normed),
    ("qwen4exp", qwen4::multi_token, BlockInput::Streams),
    ("nemotron_h_moe", nemotron_h::multi_token, BlockInput::Normed),
    ("deepseek2", deepseek2::multi_token, BlockInput::Normed),
    ("deepseek4", deepseek4::multi_token, BlockInput::Streams),
    ("glm4moe", glm4moe::multi_token, BlockInput::Normed),
    ("glm5-next", glm5::multi_token, BlockInput::Normed),
];

const ASSISTANT: &str = "gemma4-assistant";
/// A block's matrix over the embedding and the hidden state, side by side.
const JOINING: &str = "nextn.eh_proj.weight";
/// What a block's own file may leave to the target's.
const SHARED: [&str; 3] = [EMBEDDING, "output", "output_norm"];

/// A file that holds a drafter, and no model that could answer alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DrafterFile {
    MultiToken,
    Assistant,
    Eagle3,
    DFlash,
    DFlash2,
    /// outcore does not run it.
    DSpark,
}

impl DrafterFile {
    /// What a file's header shows it to be.
    pub fn of(file: &ModelFile) -> Option<Self> {
        let used = Used::default();
        let model = Source::new(file, &used).ok()?;
        match model.architecture {
            ASSISTANT => return Some(Self::Assistant),
            "eagle3" => return Some(Self::Eagle3),
            "dflash" if model.has("markov_w1") => return Some(Self::DSpark),
            "dflash" if model.has("selector_hidden") => return Some(Self::DFlash2),
            "dflash" => return Some(Self::DFlash),
            _ => {}
        }
        let has_layers = file.tensors().iter().any(|tensor| tensor.name.starts_with("blk.0."));
        (!has_layers && block_of(&model).ok()?.has(JOINING)).then_some(Self::MultiToken)
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::MultiToken => "a multi-token block",
            Self::Assistant => "Gemma 4's assistant",
            Self::Eagle3 => "an EAGLE-3 model",
            Self::DFlash => "a DFlash model",
            Self::DFlash2 => "a DFlash2 model",
            Self::DSpark => "a DSpark model",
        }
    }
}

/// A small model that drafts the token after a given one, from the target model's hidden state before that.
pub struct HiddenDrafter {
    /// Has every tensor that the graph names, with views of the target's among them.
    pub file: ModelFile,
    /// Its input is the token's embedding and then the hidden state. For each output it exports the hidden state for
    /// its next guess, as the input takes it.
    pub graph: Graph,
    /// Whether it takes the target's hidden state after the target's last norm, and not before.
    pub takes_normed: bool,
}

/// The multi-token block in `file`, if it has one that we know. `file` may be `target` itself, which [`crate::build`]
/// must accept. The graph has yet to be given its KV types.
pub fn multi_token(file: &ModelFile, target: &ModelFile) -> Result<Option<HiddenDrafter>, Error> {
    let apart = file.with_block_apart()?;
    let used = Used::default();
    let model = Source::new(apart.as_ref().unwrap_or(file), &used)?;
    let block = block_of(&model)?;
    let known = BLOCKS.iter().find(|(name, ..)| *name == model.architecture);
    let Some(&(_, build, input)) = known.filter(|_| block.has(JOINING)) else { return Ok(None) };

    let target = Source::new(target, &used)?;
    let kind = DrafterFile::MultiToken;
    kind.check("an architecture", model.architecture, target.architecture)?;
    let width = model.width()?;
    kind.check("a width", width, target.width()?)?;
    let streams = |model| if input == BlockInput::Streams { stream_count(model) } else { Ok(1) };
    kind.check("a count of residual streams", streams(&model)?, streams(&target)?)?;
    if let Some(vocabulary) = vocabulary(&model)? {
        kind.check("a vocabulary", vocabulary, target.tensor(EMBEDDING)?.rows)?;
    }

    // The graph has no operation that joins two values, so each half of the matrix takes its own.
    let joining = block.shaped(JOINING, [2 * width, width, 1])?;
    let named = |name: &str, view: Tensor| view.named(joining.name.replace("eh_proj", name));
    let halves = [
        named("e_proj", joining.columns_of(0..width)),
        named("h_proj", joining.columns_of(width..2 * width).repeated(streams(&model)?)),
    ];
    let lacking = SHARED.into_iter().filter(|name| !model.has(name));
    let borrowed = lacking.filter_map(|name| target.tensor(name).ok()).cloned();
    let file = model.file.with_views(halves)?.borrowing(target.file, borrowed)?;
    let graph = build(&Source { file: &file, ..block })?;
    Ok(Some(HiddenDrafter { file, graph, takes_normed: input == BlockInput::Normed }))
}

/// Gemma 4's assistant in `file`, over the pages of `target_graph`, which must have its KV types.
pub fn assistant(file: &ModelFile, target: &ModelFile, target_graph: &Graph) -> Result<HiddenDrafter, Error> {
    let used = Used::default();
    let model = Source::new(file, &used)?;
    let target = Source::new(target, &used)?;
    let kind = DrafterFile::Assistant;
    kind.check("an architecture", "gemma4", target.architecture)?;
    kind.check("a width", model.count("embedding_length_out", 0..=usize::MAX)?, target.width()?)?;
    let table = target.tensor(EMBEDDING)?;
    kind.check("a vocabulary", model.tensor(EMBEDDING)?.rows, table.rows)?;

    let table = table.clone().named(gemma4_assistant::TARGET_EMBEDDING);
    let file = file.borrowing(target.file, [table])?;
    let graph = gemma4_assistant::build(&Source { file: &file, ..model }, target_graph)?;
    Ok(HiddenDrafter { file, graph, takes_normed: true })
}

impl DrafterFile {
    /// Refuses a drafter that was made for a target with another value of something.
    pub(crate) fn check<T: PartialEq + Display>(self, what: &str, made_for: T, of_target: T) -> Result<(), Error> {
        if made_for == of_target {
            return Ok(());
        }
        let drafter = self.description();
        Err(Error::Mismatch(format!(
            "the drafter is {drafter} for {what} of {made_for}, and the model has {of_target}"
        )))
    }
}

/// The first layer after the model's own.
fn block_of<'a>(model: &Source<'a>) -> Result<Source<'a>, Error> {
    Ok(Source { layer: Some(model.layer_count()?), ..*model })
}

/// A file that has no rows for its tokens may still list or count them.
fn vocabulary(model: &Source<'_>) -> Result<Option<usize>, Error> {
    let rows = model.tensor(EMBEDDING).or_else(|_| model.tensor("output")).ok().map(|tensor| tensor.rows);
    let listed = model.file.settings().strings("tokenizer.ggml.tokens")?.map(|tokens| tokens.len());
    Ok(rows.or(model.optional_count("vocab_size", 0..=usize::MAX)?).or(listed))
}
