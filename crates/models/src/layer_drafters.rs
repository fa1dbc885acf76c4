//! Drafters that take the states of several of a target model's layers: EAGLE-3 and DFlash.

use outcore_formats::{ModelFile, Tensor};
use outcore_ops::{Embedding, Graph, Op, Value};

use crate::architectures::{dflash, eagle3};
use crate::blocks::{EMBEDDING, Linear, RmsNorm, cap_logits, output_name};
use crate::drafters::DrafterFile;
use crate::source::{ANY, Source, Used};
use crate::{CAP, Error, WINDOW, unsupported};

/// The id in the target's vocabulary of each row of a reduced output matrix.
pub const TOKEN_MAP: &str = "d2t";
const MASK_TOKEN: &str = "tokenizer.ggml.mask_token_id";
/// The most rows that a table has after those of its tokens.
const MOST_PADDING: usize = 1024;
/// Real blocks have up to 16 tokens.
const MAX_BLOCK: usize = 64;

pub struct LayerDrafter {
    /// Has every tensor that the graph names, with views of the target's among them.
    pub file: ModelFile,
    /// Its input is a token's embedding, then for EAGLE-3 the state that it exports, and then the target's states.
    /// It has yet to be given its KV types.
    pub graph: Graph,
    /// The values of the target's graph that it takes.
    pub target_states: Vec<Value>,
    /// With a reduced vocabulary, the token of each logit.
    pub token_map: Option<Vec<u32>>,
    /// Without this, it drafts a token at a time.
    pub block: Option<DraftBlock>,
}

/// How DFlash drafts: its outputs are a sequence's last token and then mask tokens, each of which gives a guess.
#[derive(Clone)]
pub struct DraftBlock {
    /// The most tokens of a block, with the first.
    pub size: usize,
    pub mask_token: u32,
    pub selector: Option<Selector>,
}

/// DFlash2 chooses among each position's best tokens by the token before. To a candidate's logit it adds the sum of three
/// rows' products: the one that the graph exports, that of the token before, and the candidate's.
#[derive(Clone)]
pub struct Selector {
    pub candidates: usize,
    pub predecessors: Tensor,
    pub successors: Tensor,
}

/// The drafter of this `kind` in `file`, for a target that has this graph.
pub fn layer_drafter(
    kind: DrafterFile,
    file: &ModelFile,
    target: &ModelFile,
    target_graph: &Graph,
) -> Result<LayerDrafter, Error> {
    if kind == DrafterFile::DSpark {
        return Err(Error::Unsupported("the Markov head of a DSpark drafter".into()));
    }
    let used = Used::default();
    let own = Source::new(file, &used)?;
    let target = Source::new(target, &used)?;
    let is_eagle = kind == DrafterFile::Eagle3;
    unsupported::check_settings(&own, if is_eagle { &[] } else { &[WINDOW, CAP, unsupported::CAUSAL] })?;
    let target_states = target_states(kind, &own, &target, target_graph)?;
    let vocabulary = target_graph.embedding.vocabulary;
    check_vocabulary(kind, &own, vocabulary)?;
    let token_map = token_map(&own, vocabulary)?;

    let tables = [(EMBEDDING, EMBEDDING), ("output", output_name(&target))];
    let borrow = |(name, theirs): (&str, &str)| {
        kind.check("a width", own.width()?, target.width()?)?;
        Ok(target.tensor(theirs)?.clone().named(format!("{name}.weight")))
    };
    let borrowed = tables.into_iter().filter(|(name, _)| !own.has(name)).map(borrow);
    let both = file.borrowing(target.file, borrowed.collect::<Result<Vec<_>, Error>>()?)?;
    let model = &Source { file: &both, ..own };

    let width = model.width()?;
    // DFlash's settings leave out the factor of Gemma's embeddings, which llama.cpp's converter adds.
    let is_scaled = !is_eagle && target.architecture.starts_with("gemma");
    let usual_scale = if is_scaled { target_graph.embedding.scale } else { 1.0 };
    let table = Embedding {
        scale: model.optional_factor("embedding_scale")?.unwrap_or(usual_scale),
        ..Embedding::new(model.shaped(EMBEDDING, [width, vocabulary, 1])?.name.clone(), width, vocabulary)
    };
    // Its own context is often that of its training. Past that its guesses are only worse, which the engine notices.
    model.key("context_length");
    let mut graph = Graph::new(table, None, target_graph.context);
    graph.values[Graph::INPUT.0].width += target_states.len() * target.width()?;
    let hidden = if is_eagle { eagle3::build(&mut graph, model)? } else { dflash::build(&mut graph, model)? };

    let mut norm = RmsNorm::load(model, "output_norm", width)?;
    norm.gain = model.optional_factor("logit_scale")?.unwrap_or(1.0);
    let block = (!is_eagle).then(|| block(&own, vocabulary)).transpose()?;
    let exported = match block.as_ref().map(|block| &block.selector) {
        None => Some(hidden),
        Some(None) => None,
        Some(Some(selector)) => {
            let normed = RmsNorm::load(model, "output_norm", width)?.apply(&mut graph, hidden);
            Some(Linear::load(model, "selector_hidden", width, selector.successors.columns)?.apply(&mut graph, normed))
        }
    };
    let normed = norm.apply(&mut graph, hidden);
    let rows = token_map.as_ref().map_or(vocabulary, Vec::len);
    let logits = Linear::load(model, "output", width, rows)?.apply(&mut graph, normed);
    cap_logits(&mut graph, model, logits)?;
    unsupported::check_tensors(model)?;
    unsupported::check_unread_settings(model, &graph)?;
    Ok(LayerDrafter { graph: graph.exporting(Vec::from_iter(exported)), file: both, target_states, token_map, block })
}

/// The inputs of the layers that the drafter names. The layer after the last stands for the last one's result.
fn target_states(kind: DrafterFile, own: &Source<'_>, target: &Source<'_>, graph: &Graph) -> Result<Vec<Value>, Error> {
    let drafter = kind.description();
    if graph.ops.iter().any(|op| matches!(op, Op::Streams { .. })) {
        return Err(Error::Mismatch(format!(
            "the drafter is {drafter} for one residual stream, and the model has several"
        )));
    }
    let count = target.layer_count()?;
    let usual = (kind == DrafterFile::Eagle3).then(|| vec![2, count / 2, count.saturating_sub(3)]);
    let layers = own.optional_list("target_layers")?.or(usual).filter(|layers| !layers.is_empty());
    let layers = layers.ok_or_else(|| Error::Inconsistent("the drafter names none of its target's layers".into()))?;
    let width = own.optional_count("target_hidden_size", ANY)?.unwrap_or(own.tensor("fc")?.columns / layers.len());
    kind.check("a width", width, target.width()?)?;
    kind.check("a count of layers", own.optional_count("target_block_count", ANY)?.unwrap_or(count), count)?;

    let input_of = |layer: usize| {
        let name = Some(format!("blk.{layer}.attn_norm.weight"));
        let normed = |op: &Op| match *op {
            Op::Norm { input, norm, .. } if graph.vectors[norm.weight.0].name == name => Some(input),
            _ => None,
        };
        let found =
            if layer == count { graph.hidden().map(|(value, _)| value) } else { graph.ops.iter().find_map(normed) };
        let cause = || format!("the drafter is {drafter} for at least {layer} layers, and the model has {count}");
        found.ok_or_else(|| Error::Mismatch(cause()))
    };
    layers.into_iter().map(input_of).collect()
}

/// A file that has no rows for its tokens may still count them, or list them without the table's padding.
fn check_vocabulary(kind: DrafterFile, own: &Source<'_>, of_target: usize) -> Result<(), Error> {
    let counted = own.optional_count("vocab_size", ANY)?;
    let listed = own.file.settings().strings("tokenizer.ggml.tokens")?.map(|tokens| tokens.len());
    let listed = listed.filter(|listed| !(*listed..listed + MOST_PADDING).contains(&of_target));
    let rows = own.tensor(EMBEDDING).ok().map(|table| table.rows);
    kind.check("a vocabulary", rows.or(counted).or(listed).unwrap_or(of_target), of_target)
}

fn token_map(own: &Source<'_>, vocabulary: usize) -> Result<Option<Vec<u32>>, Error> {
    let Ok(table) = own.tensor(TOKEN_MAP) else { return Ok(None) };
    let ids = own.read(TOKEN_MAP, table.columns)?;
    match ids.iter().find(|&&id| !(0.0..vocabulary as f32).contains(&id)) {
        Some(id) => Err(Error::Mismatch(format!("the drafter guesses the token {id}, and the model has {vocabulary}"))),
        None => Ok(Some(ids.into_iter().map(|id| id as u32).collect())),
    }
}

fn block(own: &Source<'_>, vocabulary: usize) -> Result<DraftBlock, Error> {
    let size = own.optional_count("block_size", 2..=MAX_BLOCK)?.unwrap_or(16);
    let missing = || Error::Inconsistent(format!("the drafter lacks the setting {MASK_TOKEN}"));
    let mask_token = own.file.settings().count(MASK_TOKEN)?.ok_or_else(missing)?;
    if mask_token >= vocabulary {
        let cause = format!("the drafter's mask is the token {mask_token}, and the model has {vocabulary}");
        return Err(Error::Mismatch(cause));
    }
    let selector = |rank: usize| {
        if !rank.is_multiple_of(4) {
            return Err(Error::Unsupported(format!("a selector of rank {rank}, no multiple of 4")));
        }
        let table = |name| own.shaped(name, [rank, vocabulary, 1]).cloned();
        let candidates = own.count("selector_top_k", 2..=vocabulary)?;
        Ok(Selector {
            candidates,
            predecessors: table("selector_predecessor")?,
            successors: table("selector_successor")?,
        })
    };
    let selector = own.optional_count("selector_rank", ANY)?.map(selector).transpose()?;
    Ok(DraftBlock { size, mask_token: mask_token as u32, selector })
}
