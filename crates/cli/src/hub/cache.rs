//! One repository's folder in the Hugging Face cache, laid out as that site's own tools do.
//!
//! `blobs/HASH` holds a file, `snapshots/COMMIT/PATH` links to it, and `refs/main` names the commit.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::{Name, choose, home, setting};

pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn of(name: &Name) -> Result<Self> {
        let root = (setting("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub"))))
            .context("there is no home folder to keep models in\n  set HF_HOME")?;
        Ok(Self { folder: root.join(format!("models--{}--{}", name.owner, name.repo)) })
    }

    /// The model's path, if every file of it is here.
    pub fn complete_model(&self, quant: Option<&str>) -> Option<PathBuf> {
        let snapshot = self.snapshot(fs::read_to_string(self.folder.join("refs/main")).ok()?.trim());
        let is_here = |path: &str| {
            ensure!(snapshot.join(path).exists());
            Ok(())
        };
        choose::gather(&snapshot, &files_under(&snapshot, ""), quant, is_here).ok()
    }

    /// The folder in which the files of `commit` will appear.
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Makes `commit` the one that is found from now on.
    pub fn adopt(&self, commit: &str) -> Result<()> {
        let refs = self.folder.join("refs");
        fs::create_dir_all(&refs).and_then(|()| fs::write(refs.join("main"), commit)).map_err(|e| self.unwritable(e))
    }

    /// Makes `path` appear in `snapshot`, once `complete` has appended whatever the blob still lacks.
    pub fn store(
        &self,
        snapshot: &Path,
        path: &str,
        blob: &str,
        complete: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let unwritable = |error| self.unwritable(error);
        let blobs = self.folder.join("blobs");
        let (whole, partial) = (blobs.join(blob), blobs.join(format!("{blob}.part")));
        if !whole.exists() {
            fs::create_dir_all(&blobs).map_err(unwritable)?;
            let mut file = File::options().create(true).append(true).open(&partial).map_err(unwritable)?;
            // Another process may be fetching the same blob, and have finished by the time that we hold the lock.
            file.lock().map_err(unwritable)?;
            if !whole.exists() {
                complete(&mut file)?;
                file.sync_all().and_then(|()| fs::rename(&partial, &whole)).map_err(unwritable)?;
            }
        }
        let link = snapshot.join(path);
        let target = format!("{}blobs/{blob}", "../".repeat(path.split('/').count() + 1));
        match fs::create_dir_all(link.parent().unwrap_or(snapshot)).and_then(|()| symlink(target, &link)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(unwritable(error)),
            _ => Ok(()),
        }
    }

    fn unwritable(&self, error: io::Error) -> anyhow::Error {
        anyhow!("cannot write to {}: {error}\n  set HF_HOME to a folder that you can write to", self.folder.display())
    }
}

/// The paths of the files below `folder`, each after `prefix`. What cannot be listed counts as not cached.
fn files_under(folder: &Path, prefix: &str) -> Vec<String> {
    let paths = |entry: fs::DirEntry| {
        let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
        let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
        if is_folder { files_under(&entry.path(), &format!("{path}/")) } else { vec![path] }
    };
    fs::read_dir(folder).into_iter().flatten().flatten().flat_map(paths).collect()
}
