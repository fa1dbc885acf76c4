//! From what the user gave as MODEL to a path, downloading from Hugging Face where need be.

mod cache;
mod choose;
mod remote;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};

use cache::Cache;
use remote::Remote;

/// `owner/repo` or `owner/repo:QUANT`.
#[derive(Debug, PartialEq)]
struct Name<'a> {
    owner: &'a str,
    repo: &'a str,
    quant: Option<&'a str>,
}

impl<'a> Name<'a> {
    /// Gives `None` for what can only have been meant as a path.
    fn parse(text: &'a str) -> Option<Self> {
        let (id, quant) = text.split_once(':').map_or((text, None), |(id, quant)| (id, Some(quant)));
        let (owner, repo) = id.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric())
                && word.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
        };
        let is_file = [".gguf", ".safetensors"].iter().any(|ending| repo.to_lowercase().ends_with(ending));
        ([owner, repo].into_iter().chain(quant).all(is_word) && !is_file).then_some(Self { owner, repo, quant })
    }

    fn id(&self) -> String {
        format!("{}/{}", self.owner, self.repo)
    }
}

/// The GGUF file or safetensors folder that `model` stands for. A path that exists wins over a name.
pub fn locate(model: &Path) -> Result<PathBuf> {
    // Whatever else is wrong with the path, such as its permissions, is for the reader of the file to say.
    if model.try_exists().unwrap_or(true) {
        return Ok(model.into());
    }
    let missing = format!("there is no file or folder {}", model.display());
    let Some(name) = model.to_str().and_then(Name::parse) else {
        bail!("{missing}\n  give a GGUF file, a folder of safetensors, or a Hugging Face name such as owner/repo");
    };
    let cache = Cache::of(&name)?;
    if let Some(path) = cache.complete_model(name.quant) {
        return Ok(path);
    }
    if Path::new(name.owner).is_dir() {
        bail!("{missing}\n  check the path; if it is a Hugging Face name, run from where no {} folder is", name.owner);
    }
    if setting("HF_HUB_OFFLINE").is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase())) {
        bail!("{missing}, and the Hugging Face cache lacks all or part of it\n  unset HF_HUB_OFFLINE to download it");
    }
    let remote = Remote::open(name.id()).map_err(|cause| anyhow!("{missing}, and {cause}"))?;
    let snapshot = cache.snapshot(remote.commit());
    let path = choose::gather(&snapshot, &remote.paths(), name.quant, |path| {
        if snapshot.join(path).exists() {
            return Ok(());
        }
        let file = remote.file(path)?;
        cache.store(&snapshot, path, file.blob(), |partial| remote.download(file, partial))
    })?;
    cache.adopt(remote.commit())?;
    Ok(path)
}

/// An environment variable, where an empty one counts as unset.
fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn user_caches() -> Option<PathBuf> {
    setting("XDG_CACHE_HOME").map(PathBuf::from).or(env::home_dir().map(|home| home.join(".cache")))
}

/// Where Hugging Face's own tools keep their token and, by default, their cache.
fn home() -> Option<PathBuf> {
    setting("HF_HOME").map(PathBuf::from).or_else(|| Some(user_caches()?.join("huggingface")))
}

#[cfg(test)]
mod tests {
    use super::Name;

    #[test]
    fn paths_are_not_names() {
        assert_eq!(Name::parse("a-b/C_1.5:Q4_K_M"), Some(Name { owner: "a-b", repo: "C_1.5", quant: Some("Q4_K_M") }));
        assert_eq!(Name::parse("a/b"), Some(Name { owner: "a", repo: "b", quant: None }));
        for path in ["a", "./a", "../a", "/a", "~/a", "a/", "a/b/c", "a/..", "a/b.gguf", "a/b.GGUF", "a/b c", "a/b:"] {
            assert_eq!(Name::parse(path), None, "{path}");
        }
    }
}
