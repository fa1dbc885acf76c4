//! Which of a repository's drafters is fetched with a model.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use outcore_formats::{ModelFile, drafters_among};

use crate::Frontend;
use crate::cache::Cache;
use crate::preview::Preview;
use crate::remote::{Entry, Remote};

/// Chooses the drafter to fetch with a GGUF model.
pub struct Search<'a> {
    pub remote: &'a Remote<'a>,
    pub cache: &'a Cache,
    pub preview: &'a Preview<'a>,
    pub frontend: &'a dyn Frontend,
}

impl Search<'_> {
    /// The files of the best drafter that can run with the `model` of these shards, unless that needs none. The error is
    /// why the best was refused, if all were.
    pub fn best(&self, model: &[Entry]) -> Result<Option<Vec<Entry>>> {
        let Self { remote, cache, preview, frontend } = *self;
        let mut drafters = drafters_among(&model[0].path, &remote.paths(), &|path| remote.size(path));
        if drafters.is_empty() {
            return Ok(None);
        }
        let snapshot = cache.snapshot(remote.commit());
        let model = match model.iter().all(|file| snapshot.join(&file.path).exists()) {
            true => snapshot.join(&model[0].path),
            false => preview.add_headers(model)?,
        };
        if has_own_block(&model) {
            return Ok(None);
        }

        // A repository's quants share one drafter.
        let links = cache.commits().into_iter().flat_map(|commit| cache.links(&commit));
        let cached: BTreeSet<String> = links.map(|link| link.name).collect();
        drafters.sort_by_key(|paths| !cached.contains(&paths[0]));
        let mut refusal = None;
        for paths in drafters {
            let files = remote.files(&paths)?;
            if files.iter().all(|file| cache.find(remote.commit(), file).is_some()) {
                return Ok(Some(files));
            }
            match frontend.check_drafter(&model, &preview.add_headers(&files)?) {
                Ok(()) => return Ok(Some(files)),
                Err(error) => refusal = refusal.or(Some(error.context(paths[0].escape_debug().to_string()))),
            }
        }
        refusal.map_or(Ok(None), Err)
    }
}

/// Whether the model's own file has a multi-token block, which drafts in place of any other file.
pub fn has_own_block(model: &Path) -> bool {
    ModelFile::open(model).is_ok_and(|file| file.tensors().iter().any(|tensor| tensor.name.contains(".nextn.")))
}
