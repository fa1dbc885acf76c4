//! Model architectures as lists of operations.
//!
//! [`build`] turns a model's settings and the shapes of its tensors into a [`Graph`]. Each architecture is one file
//! that strings shared blocks together. A block checks its tensors against the settings, and adds
//! its operations. To add an architecture, write such a file and list it in `ARCHITECTURES`.

mod architectures;
mod blocks;
mod drafters;
mod error;
mod layer_drafters;
mod rope;
mod source;
mod unsupported;

use outcore_formats::ModelFile;
use outcore_ops::{Graph, KvType};

use architectures::{
    deepseek2, deepseek4, gemma3, gemma4, glm4moe, glm5, gpt_oss, granitemoe, laguna, llama, minimax_m2, mistral3,
    muse_glimmer, nemotron_h, qwen, qwen4, qwen35, smollm3,
};
pub use drafters::{DrafterFile, HiddenDrafter, assistant, multi_token};
pub use error::Error;
pub use layer_drafters::{DraftBlock, LayerDrafter, Selector, TOKEN_MAP, layer_drafter};
use source::{Source, Used};

type Build = fn(&Source<'_>) -> Result<Graph, Error>;

const WINDOW: &str = "attention.sliding_window";
const CAP: &str = "final_logit_softcapping";

/// By the value of `general.architecture`, each with the settings of `unsupported.rs` that it implements.
const ARCHITECTURES: [(&str, Build, &[&str]); 24] = [
    ("llama", llama::build, &[WINDOW]),
    ("internlm2", llama::build, &[]),
    ("qwen2", qwen::build, &[]),
    ("qwen3", qwen::build, &[]),
    ("qwen3moe", qwen::build, &[]),
    ("nemotron_h", nemotron_h::build, &[]),
    ("nemotron_h_moe", nemotron_h::build, &[]),
    ("qwen3next", qwen35::build, &[]),
    ("qwen35", qwen35::build, &[]),
    ("qwen35moe", qwen35::build, &[]),
    ("qwen4exp", qwen4::build, &[]),
    ("deepseek4", deepseek4::build, &[WINDOW]),
    ("glm5-next", glm5::build, &[]),
    ("gemma3", gemma3::build, &[WINDOW, CAP]),
    ("gemma4", gemma4::build, &[WINDOW, CAP]),
    ("gpt-oss", gpt_oss::build, &[WINDOW]),
    ("granitemoe", granitemoe::build, &[]),
    ("glm4moe", glm4moe::build, &[]),
    ("minimax-m2", minimax_m2::build, &[]),
    ("laguna", laguna::build, &[WINDOW]),
    ("muse-glimmer", muse_glimmer::build, &[WINDOW, CAP]),
    ("mistral3", mistral3::build, &[WINDOW, "attention.temperature_scale", "rope.scaling.yarn_log_multiplier"]),
    ("smollm3", smollm3::build, &[WINDOW]),
    ("deepseek2", deepseek2::build, &["rope.scaling.yarn_log_multiplier"]),
];

/// Lists the operations of the model in `file`, without reading its weights.
///
/// A file with a tensor or a setting that the graph would leave out is refused: it would run, and answer wrongly.
pub fn build(file: &ModelFile) -> Result<Graph, Error> {
    let used = Used::default();
    let model = Source::new(file, &used)?;
    if let Some(drafter) = DrafterFile::of(file) {
        return Err(Error::OnlyDrafts(drafter.description()));
    }
    let Some((_, build, implemented)) = ARCHITECTURES.iter().find(|(name, ..)| *name == model.architecture) else {
        let known = ARCHITECTURES.map(|(name, ..)| name).join(", ");
        return Err(Error::Architecture { name: model.architecture.into(), known });
    };
    unsupported::check_settings(&model, implemented)?;
    let graph = build(&model)?;
    unsupported::check_tensors(&model)?;
    unsupported::check_unread_settings(&model, &graph)?;
    if graph.attentions().next().is_none() && graph.sparse_attentions().next().is_none() {
        return Err(Error::Unsupported("no layer of attention".into()));
    }
    Ok(graph.with_kv_types([KvType::F16; 2]))
}
