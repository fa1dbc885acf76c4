//! Lists the draft models that `--draft auto` tries when the user has named none.

use outcore_formats::drafters_beside;

use crate::model::Model;
use crate::options::{Draft, Options};

/// The most files that are tried. Each costs a plan.
const MOST_FILES: usize = 3;

/// A draft model that may turn out to be damaged, or not to suit the target.
pub(crate) struct DraftCandidate {
    /// For people.
    pub name: String,
    /// The options with which a user would have asked for it.
    pub options: Options,
}

/// The best comes first.
pub(crate) fn candidates(target: &Model, options: &Options) -> Vec<DraftCandidate> {
    if options.draft != Draft::Auto || options.draft_model.is_some() || !options.drafts() {
        return Vec::new();
    }
    let has_block = !matches!(outcore_models::multi_token(&target.file, &target.file), Ok(None));
    let own = has_block.then(|| Options { draft: Draft::Mtp, ..options.clone() });
    let files = drafters_beside(target.path()).into_iter().take(MOST_FILES);
    let beside = files.map(|path| Options { draft_model: Some(path), ..options.clone() });
    own.into_iter().chain(beside).map(|options| DraftCandidate { name: drafter_name(&options), options }).collect()
}

/// What people call the draft model that these options ask for.
pub(crate) fn drafter_name(options: &Options) -> String {
    match (&options.draft_model, options.draft) {
        (Some(path), _) => path.display().to_string(),
        (None, Draft::Copy) => "a 4-bit copy of the model".into(),
        (None, _) => "the model's multi-token block".into(),
    }
}
