//! Models by their Hugging Face names: finding, downloading, listing and deleting them.

mod cache;
mod choose;
mod inventory;
mod remote;

use std::path::{Path, PathBuf};
use std::{env, fmt};

use anyhow::{Result, anyhow, bail};

use crate::terminal;
use crate::terminal::usage;
use cache::Cache;
pub use cache::root;
pub use inventory::{Held, list};
use remote::Remote;

const NOT_CACHED: &str = "the Hugging Face cache lacks all or part of it\n  unset HF_HUB_OFFLINE to download it";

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

    fn require(text: &'a str) -> Result<Self> {
        let advice = "give owner/repo or owner/repo:QUANT";
        Self::parse(text).ok_or_else(|| usage(format!("{text:?} is not a Hugging Face name\n  {advice}")))
    }

    fn id(&self) -> String {
        format!("{}/{}", self.owner, self.repo)
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id())?;
        self.quant.map_or(Ok(()), |quant| write!(f, ":{quant}"))
    }
}

pub struct Pulled {
    /// The GGUF file or safetensors folder to open.
    pub path: PathBuf,
    pub downloaded_bytes: u64,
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
    if is_offline() {
        bail!("{missing}, and {NOT_CACHED}");
    }
    let remote = Remote::open(name.id()).map_err(|cause| anyhow!("{missing}, and {cause}"))?;
    Ok(download(&remote, &cache, name.quant)?.path)
}

/// Brings the model to the hub's newest version. Without the hub, a whole copy in the cache will do.
pub fn pull(name: &str) -> Result<Pulled> {
    let name = Name::require(name)?;
    let cache = Cache::of(&name)?;
    let remote = if is_offline() { Err(anyhow!(NOT_CACHED)) } else { Remote::open(name.id()) };
    match (remote, cache.complete_model(name.quant)) {
        (Ok(remote), _) => download(&remote, &cache, name.quant),
        (Err(cause), None) => bail!("cannot pull {name}: {cause}"),
        (Err(cause), Some(path)) => {
            terminal::notices((!is_offline()).then(|| format!("the cached {name} may be out of date: {cause}")));
            Ok(Pulled { path, downloaded_bytes: 0 })
        }
    }
}

/// Deletes one quant, or without one the whole repository. Gives the bytes freed.
pub fn remove(name: &str) -> Result<u64> {
    inventory::remove(&Name::require(name)?)
}

fn download(remote: &Remote, cache: &Cache, quant: Option<&str>) -> Result<Pulled> {
    let (snapshot, mut downloaded_bytes) = (cache.snapshot(remote.commit()), 0);
    let path = choose::gather(&snapshot, &remote.paths(), quant, |path| {
        let file = remote.file(path)?;
        if snapshot.join(path).exists() {
            return Ok(());
        }
        cache.store(remote.commit(), path, file.blob(), |partial| {
            downloaded_bytes += remote.download(file, partial)?;
            Ok(())
        })
    })?;
    cache.adopt(remote.commit())?;
    Ok(Pulled { path, downloaded_bytes })
}

fn is_offline() -> bool {
    setting("HF_HUB_OFFLINE").is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

/// An environment variable, where an empty one counts as unset.
fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn user_caches() -> Option<PathBuf> {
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
