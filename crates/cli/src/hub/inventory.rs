//! The models that the Hugging Face cache holds, and their deletion.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};

use super::cache::{Cache, Link, entries, files_under, root};
use super::{Name, choose};

/// A model of which the cache has all or part.
pub struct Held {
    /// As `run` and `rm` take it.
    pub name: String,
    /// Of all its versions together.
    pub bytes: u64,
    /// `None` while part of it is missing.
    pub path: Option<PathBuf>,
}

/// In the order of their names. Repositories with neither safetensors nor GGUF weights are other programs' business.
pub fn list() -> Result<Vec<Held>> {
    let mut held = Vec::new();
    for folder in entries(&root()?) {
        let id = folder.file_name().and_then(|name| name.to_str()?.strip_prefix("models--"));
        let id = id.unwrap_or_default().replacen("--", "/", 1);
        if let Some(name) = Name::parse(&id) {
            held.extend(models(&name, &Cache { folder }));
        }
    }
    held.sort_by_key(|model| model.name.to_lowercase());
    Ok(held)
}

fn models(repository: &Name, cache: &Cache) -> Vec<Held> {
    let links = cache.links();
    let describe = |quant: Option<&str>, has: &dyn Fn(&String) -> bool| {
        let files = links.iter().filter(|link| has(&link.name)).filter_map(|link| link.path.canonicalize().ok());
        let bytes = files.collect::<BTreeSet<_>>().iter().map(|file| size(file)).sum();
        // The name alone may stand for another model of the repository, if that one is whole.
        let is_this = |path: &PathBuf| match quant {
            Some(_) => links.iter().any(|link| has(&link.name) && link.path == *path),
            None => path.is_dir(),
        };
        let path = cache.complete_model(quant).filter(is_this);
        Held { name: Name { quant, ..*repository }.to_string(), bytes, path }
    };
    let has_safetensors = links.iter().any(|link| choose::marks_safetensors(&link.name));
    let safetensors = has_safetensors.then(|| describe(None, &|name| !name.ends_with(".gguf")));
    let ggufs = choose::gguf_models(links.iter().map(|link| &link.name));
    let quants = (ggufs.iter())
        .map(|(stem, shards)| describe(Some(choose::quant_of(&ggufs, stem)), &|name| shards.contains(name)));
    safetensors.into_iter().chain(quants).collect()
}

/// Gives the bytes freed. Links are deleted, but followed only to the repository's own blobs.
pub fn remove(name: &Name) -> Result<u64> {
    let cache = Cache::of(name)?;
    let absent = || anyhow!("the Hugging Face cache has no {name}\n  `outcore list` shows what it has");
    ensure!(cache.folder.exists(), absent());
    let inside = root()?.canonicalize()?;
    let check = |folder: &Path| {
        let real = folder.canonicalize()?;
        if !real.starts_with(&inside) {
            bail!("{} leads out of the cache\n  delete what you want in {} yourself", folder.display(), real.display());
        }
        Ok(())
    };
    let failed = |path: &Path, error| anyhow!("cannot delete {}: {error}\n  check its permissions", path.display());
    check(&cache.folder)?;

    if let Some(quant) = name.quant {
        let links = cache.links();
        let models = choose::gguf_models(links.iter().map(|link| &link.name));
        let stem = choose::pick(&models, quant).ok_or_else(absent)?;
        let (shards, listed) = (&models[stem], choose::quant_of(&models, stem));
        ensure!(quant.len() >= listed.len(), "the Hugging Face cache has no {name}\n  its nearest quant is {listed}");
        let (going, staying): (Vec<&Link>, Vec<&Link>) = links.iter().partition(|link| shards.contains(&link.name));
        if !staying.is_empty() {
            let shared: HashSet<PathBuf> = staying.iter().filter_map(|link| cache.blob(link)).collect();
            let blobs: BTreeSet<PathBuf> = going.iter().filter_map(|link| cache.blob(link)).collect();
            // Blobs go first: if we are stopped, the links that are left let `rm` find the rest.
            let files = blobs.iter().filter(|blob| !shared.contains(*blob)).chain(going.iter().map(|link| &link.path));
            files.clone().filter_map(|file| file.parent()).try_for_each(check)?;
            let delete = |file: &PathBuf| {
                let bytes = size(file);
                fs::remove_file(file).map(|()| bytes).map_err(|error| failed(file, error))
            };
            return files.map(delete).sum();
        }
    }
    let bytes = files_under(&cache.folder, "").iter().map(|file| size(&cache.folder.join(file))).sum();
    fs::remove_dir_all(&cache.folder).map_err(|error| failed(&cache.folder, error))?;
    Ok(bytes)
}

/// A link has none.
fn size(file: &Path) -> u64 {
    file.symlink_metadata().ok().filter(|about| about.is_file()).map_or(0, |about| about.len())
}
