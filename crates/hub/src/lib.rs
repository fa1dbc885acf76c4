//! Models by their Hugging Face names: finding, downloading, listing and deleting them.
//!
//! - [`locate`] turns a path or a [`Name`] into a path to open, and downloads only what the cache lacks.
//! - [`pull`] brings a model and its drafter to the hub's newest version.
//! - [`list`] and [`remove`] manage the [`cache_folder`].
//!
//! The cache, the token, the proxies and the other settings are those of Hugging Face's own tools, from the environment.
//! Calls block, and threads and processes may download into one cache at once. An error's text gives the cause, and on
//! its next line the way out. This crate neither prints nor loads a model: the caller's [`Frontend`] does both.
#![warn(missing_docs)]

mod cache;
mod choose;
mod client;
mod download;
mod drafters;
mod environment;
mod header;
mod inventory;
mod name;
mod part;
mod preview;
mod proxy;
mod quants;
mod refusal;
mod remote;
mod remove;
mod retry;
mod transfer;
mod unchanged;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};

use cache::Cache;
use choose::Wanted;
use download::Download;
use environment::offline_switch;
pub use environment::{cache_folder, wants_progress};
pub use inventory::{CachedModel, list};
pub use name::Name;
use remote::Remote;
pub use remove::remove;

/// What a download needs of the program that asks for it.
pub trait Frontend: Sync {
    /// Tells the user something that is not an error, such as a wait before the next try.
    fn note(&self, text: &str);
    /// Called often while weights arrive.
    fn progress(&self, progress: &Progress);
    /// Refuses a folder, which has no weights yet, if its `config.json` rules the model out.
    fn check_config(&self, folder: &Path) -> Result<()>;
    /// Refuses a GGUF file or a folder that would not load. Its weights read as zeros.
    fn check_model(&self, path: &Path) -> Result<()>;
    /// Refuses a drafter's GGUF file that would not run with the model's. The weights of both may read as zeros.
    fn check_drafter(&self, _model: &Path, _drafter: &Path) -> Result<()> {
        Ok(())
    }
}

/// How far a model's download has come.
pub struct Progress<'a> {
    /// The file that is being fetched, by its path in the repository.
    pub file: &'a str,
    /// The bytes of `total` that have arrived.
    pub done: u64,
    /// The bytes of the whole model and its drafter that the cache lacked.
    pub total: u64,
}

/// A model that is whole in the cache.
pub struct Pulled {
    /// The GGUF file or safetensors folder to open.
    pub path: PathBuf,
    /// Zero if the cache had all of the model and its drafter.
    pub downloaded_bytes: u64,
}

/// The GGUF file or safetensors folder that `model` stands for. A path that exists wins over a name.
pub fn locate(model: &Path, frontend: &dyn Frontend) -> Result<PathBuf> {
    locate_as(Wanted::Model, model, frontend)
}

/// As [`locate`], but a model that has to be downloaded comes with its drafter, as in [`pull`].
pub fn locate_with_drafter(model: &Path, frontend: &dyn Frontend) -> Result<PathBuf> {
    locate_as(Wanted::ModelAndDrafter, model, frontend)
}

/// As [`locate`], but the name of a repository that has only drafters stands for one of those.
pub fn locate_drafter(drafter: &Path, frontend: &dyn Frontend) -> Result<PathBuf> {
    locate_as(Wanted::Drafter, drafter, frontend)
}

fn locate_as(wanted: Wanted, model: &Path, frontend: &dyn Frontend) -> Result<PathBuf> {
    // On Windows, a name with a colon is no valid path. Whatever else is wrong with a path, such as its permissions, is
    // for the reader of the file to say.
    if model.try_exists().unwrap_or_else(|error| error.kind() != ErrorKind::InvalidFilename) {
        return Ok(model.into());
    }
    let missing = format!("there is no file or folder {}", model.display());
    let Some(name) = model.to_str().and_then(Name::parse) else {
        bail!("{missing}\n  give a GGUF file, a folder of safetensors, or a Hugging Face name such as owner/repo");
    };
    let cache = Cache::of(&name)?;
    if let Some(path) = cached(&name, wanted, &cache, frontend) {
        return Ok(path);
    }
    if Path::new(name.owner).is_dir() {
        bail!("{missing}\n  check the path; if it is a Hugging Face name, run from where no {} folder is", name.owner);
    }
    let remote = open(&name, frontend).map_err(|cause| anyhow!("{missing}, and {cause}"))?;
    Ok(download(&name, wanted, &remote, &cache, frontend)?.path)
}

/// Brings the model to the hub's newest version. Without the hub, a whole copy in the cache will do.
///
/// The repository's best drafter for the model comes with it. If that cannot be fetched, a note says why.
pub fn pull(name: &Name, frontend: &dyn Frontend) -> Result<Pulled> {
    let cache = Cache::of(name)?;
    let cause = match open(name, frontend) {
        Ok(remote) => return download(name, Wanted::ModelAndDrafter, &remote, &cache, frontend),
        Err(cause) => cause,
    };
    let Some(path) = cached(name, Wanted::Model, &cache, frontend) else { bail!("cannot pull {name}: {cause}") };
    if offline_switch().is_none() {
        frontend.note(&format!("the cached {name} may be out of date: {cause}"));
    }
    Ok(Pulled { path, downloaded_bytes: 0 })
}

fn cached(name: &Name, wanted: Wanted, cache: &Cache, frontend: &dyn Frontend) -> Option<PathBuf> {
    let found = inventory::find(name, wanted, &inventory::versions(cache))?;
    found.notes.iter().for_each(|note| frontend.note(note));
    Some(found.path)
}

fn open<'a>(name: &Name, frontend: &'a dyn Frontend) -> Result<Remote<'a>> {
    match offline_switch() {
        Some(switch) => bail!(
            "the Hugging Face cache lacks all or part of it\n  \
             unset {switch} to download it, or take a name from `outcore list`"
        ),
        None => Remote::open(name, frontend),
    }
}

fn download(name: &Name, wanted: Wanted, remote: &Remote, cache: &Cache, frontend: &dyn Frontend) -> Result<Pulled> {
    Download { name, wanted, remote, cache, frontend }.run().map_err(|cause| anyhow!("cannot pull {name}: {cause}"))
}
