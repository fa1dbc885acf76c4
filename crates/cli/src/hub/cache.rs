//! One repository's folder in the Hugging Face cache, laid out as that site's own tools do.
//!
//! `blobs/HASH` holds a file, `snapshots/COMMIT/PATH` links to it, and `refs/main` names the commit. We add
//! `downloading/COMMIT/PATH`, which links to `blobs/HASH.part` while that grows, to tell whose part it is.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::{Name, choose, home, setting};
use crate::terminal;

const SNAPSHOTS: &str = "snapshots";
const DOWNLOADING: &str = "downloading";

/// The folder of all repositories.
pub fn root() -> Result<PathBuf> {
    (setting("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub"))))
        .context("there is no home folder to keep models in\n  set HF_HOME")
}

pub struct Cache {
    pub folder: PathBuf,
}

/// A file of some version of the repository, whole or not.
pub struct Link {
    /// Within the repository.
    pub name: String,
    pub path: PathBuf,
}

impl Cache {
    pub fn of(name: &Name) -> Result<Self> {
        Ok(Self { folder: root()?.join(format!("models--{}--{}", name.owner, name.repo)) })
    }

    /// The model's path, if every file of it is here. A quant stays in its snapshot when another brings a newer one.
    pub fn complete_model(&self, quant: Option<&str>) -> Option<PathBuf> {
        let refs = self.folder.join("refs");
        let named = |name: &str| Some(self.snapshot(fs::read_to_string(refs.join(name)).ok()?.trim()));
        let branches: Vec<PathBuf> = files_under(&refs, "").iter().filter_map(|name| named(name)).collect();
        let mut older = entries(&self.folder.join(SNAPSHOTS));
        older.retain(|snapshot| !branches.contains(snapshot));
        older.sort_by_key(|snapshot| Reverse(snapshot.metadata().and_then(|about| about.modified()).ok()));
        named("main").into_iter().chain(older).find_map(|snapshot| {
            let is_here = |path: &str| {
                ensure!(snapshot.join(path).exists());
                Ok(())
            };
            // A file whose download was cut is still the one that the name means.
            let begun = files_under(&self.folder.join(DOWNLOADING).join(snapshot.file_name()?), "");
            choose::gather(&snapshot, &[files_under(&snapshot, ""), begun].concat(), quant, is_here).ok()
        })
    }

    pub fn links(&self) -> Vec<Link> {
        let versions = [SNAPSHOTS, DOWNLOADING].into_iter().flat_map(|kind| entries(&self.folder.join(kind)));
        let links = |version: PathBuf| {
            files_under(&version, "").into_iter().map(move |name| Link { path: version.join(&name), name })
        };
        versions.flat_map(links).collect()
    }

    /// The blob of this repository that `link` leads to. Where links are not allowed, snapshots hold the files.
    pub fn blob(&self, link: &Link) -> Option<PathBuf> {
        let blob = self.folder.join("blobs").join(fs::read_link(&link.path).ok()?.file_name()?);
        (blob.canonicalize().ok()? == link.path.canonicalize().ok()?).then_some(blob)
    }

    /// The folder in which the files of `commit` will appear.
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join(SNAPSHOTS).join(commit)
    }

    /// Makes `commit` the one that is found from now on.
    pub fn adopt(&self, commit: &str) -> Result<()> {
        let refs = self.folder.join("refs");
        fs::create_dir_all(&refs).and_then(|()| fs::write(refs.join("main"), commit)).map_err(|e| self.unwritable(e))
    }

    /// Makes `path` appear in the snapshot of `commit`, once `complete` has appended whatever the blob still lacks.
    pub fn store(
        &self,
        commit: &str,
        path: &str,
        blob: &str,
        complete: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let unwritable = |error| self.unwritable(error);
        let link = |kind: &str, blob: &str| {
            let link = self.folder.join(kind).join(commit).join(path);
            let target = format!("{}blobs/{blob}", "../".repeat(path.split('/').count() + 1));
            match fs::create_dir_all(link.parent().unwrap_or(&link)).and_then(|()| symlink(target, &link)) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(unwritable(error)),
                _ => Ok(()),
            }
        };
        let (blobs, part) = (self.folder.join("blobs"), format!("{blob}.part"));
        let (whole, partial) = (blobs.join(blob), blobs.join(&part));
        if !whole.exists() {
            fs::create_dir_all(&blobs).map_err(unwritable)?;
            link(DOWNLOADING, &part)?;
            let mut file = File::options().create(true).read(true).append(true).open(&partial).map_err(unwritable)?;
            // Another process may be fetching the same blob, and have finished by the time that we hold the lock.
            if file.try_lock().is_err() {
                terminal::note(format_args!("Waiting for another program that is downloading {path}"));
                file.lock().map_err(unwritable)?;
            }
            if !whole.exists() {
                complete(&mut file)?;
                file.sync_all().and_then(|()| fs::rename(&partial, &whole)).map_err(unwritable)?;
            }
            // One that is left leads nowhere, and counts for nothing.
            let _ = fs::remove_file(self.folder.join(DOWNLOADING).join(commit).join(path));
        }
        link(SNAPSHOTS, blob)
    }

    fn unwritable(&self, error: io::Error) -> anyhow::Error {
        anyhow!("cannot write to {}: {error}\n  set HF_HOME to a folder that you can write to", self.folder.display())
    }
}

/// What is in `folder`. What cannot be listed counts as not cached.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// The paths of the files below `folder`, each after `prefix`. A link to a folder counts as a file.
pub fn files_under(folder: &Path, prefix: &str) -> Vec<String> {
    let paths = |entry: fs::DirEntry| {
        let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
        let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
        if is_folder { files_under(&entry.path(), &format!("{path}/")) } else { vec![path] }
    };
    fs::read_dir(folder).into_iter().flatten().flatten().flat_map(paths).collect()
}
