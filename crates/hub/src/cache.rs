//! One repository's folder in the Hugging Face cache, laid out as that site's own tools do.
//!
//! `blobs/HASH` holds a file, `snapshots/COMMIT/PATH` links to it, and `refs/main` names the commit. Where there are no
//! links, the snapshot holds the file itself. We add two things:
//!
//! - `downloading/COMMIT/PATH` names `blobs/HASH.part` while that grows, to tell whose part it is.
//! - `listings/COMMIT.json` has all of the commit's paths, so that a name means the same file without the hub.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use outcore_system::{retry_while_busy, symlink_file};

use crate::environment::{cache_folder, is_on};
use crate::remote::{Entry, is_hash};
use crate::{Name, part};

pub const BLOBS: &str = "blobs";
pub const REFS: &str = "refs";
pub const SNAPSHOTS: &str = "snapshots";
pub const DOWNLOADING: &str = "downloading";
pub const LISTINGS: &str = "listings";
/// Where huggingface_hub keeps its own listings.
pub const TREES: &str = "trees";
const PART_ENDING: &str = ".part";
/// Tells backup programs that the folder can be made again. See <https://bford.info/cachedir/>.
const CACHEDIR_TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55\n";

pub struct Cache {
    /// The folder of all repositories.
    pub root: PathBuf,
    pub folder: PathBuf,
    folder_name: String,
}

/// A file of some commit of the repository, whole or not.
pub struct Link {
    /// The file's path within the repository.
    pub name: String,
    pub path: PathBuf,
    pub is_partial: bool,
}

impl Cache {
    pub fn of(name: &Name) -> Result<Self> {
        let root = cache_folder()?;
        let folder_name = format!("models--{}--{}", name.owner, name.repo);
        Ok(Self { folder: root.join(&folder_name), root, folder_name })
    }

    /// The folder in which the files of `commit` will appear.
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join(SNAPSHOTS).join(commit)
    }

    /// The commits of which anything is cached.
    pub fn commits(&self) -> BTreeSet<String> {
        let folders = [SNAPSHOTS, DOWNLOADING].into_iter().flat_map(|kind| entries(&self.folder.join(kind)));
        folders
            .filter(|folder| folder.is_dir())
            .filter_map(|folder| Some(folder.file_name()?.to_str()?.into()))
            .collect()
    }

    pub fn links(&self, commit: &str) -> Vec<Link> {
        let links = |kind: &'static str| {
            let folder = self.folder.join(kind).join(commit);
            let link = |name: String| Link { path: folder.join(&name), name, is_partial: kind == DOWNLOADING };
            files_under(&folder).into_iter().map(link).collect::<Vec<_>>()
        };
        [SNAPSHOTS, DOWNLOADING].into_iter().flat_map(links).collect()
    }

    /// The blob or part of this repository that `link` leads to.
    pub fn blob(&self, link: &Link) -> Option<PathBuf> {
        let blobs = self.folder.join(BLOBS);
        match fs::read_link(&link.path) {
            Ok(target) => {
                let blob = blobs.join(target.file_name()?);
                (blob.canonicalize().ok()? == link.path.canonicalize().ok()?).then_some(blob)
            }
            Err(_) if link.is_partial => {
                let name = fs::read_to_string(&link.path).ok()?;
                Some(blobs.join(&name))
                    .filter(|part| name.strip_suffix(PART_ENDING).is_some_and(is_hash) && part.exists())
            }
            Err(_) => None,
        }
    }

    /// All paths that `commit` has on the hub, if a download has kept them.
    pub fn listing(&self, commit: &str) -> Option<Vec<String>> {
        let read = |kind: &str| {
            let bytes = fs::read(self.folder.join(kind).join(format!("{commit}.json"))).ok()?;
            serde_json::from_slice::<serde_json::Value>(&bytes).ok()
        };
        let own = read(LISTINGS).and_then(|paths| serde_json::from_value(paths).ok());
        own.or_else(|| Some(read(TREES)?.get("files")?.as_object()?.keys().cloned().collect()))
    }

    /// Makes the snapshot of `commit`, whose files on the hub are `paths`.
    pub fn begin(&self, commit: &str, paths: &[String]) -> Result<()> {
        let begin = || {
            fs::create_dir_all(self.snapshot(commit))?;
            // Nothing of ours depends on the tag.
            let _ = create(&self.root.join("CACHEDIR.TAG"), CACHEDIR_TAG);
            update(&self.folder.join(LISTINGS).join(format!("{commit}.json")), &serde_json::to_vec(paths)?)
        };
        begin().map_err(|error| unwritable(&self.folder, error))
    }

    /// Makes `commit` the one that is found from now on.
    pub fn adopt(&self, commit: &str) -> Result<()> {
        update(&self.folder.join(REFS).join("main"), commit.as_bytes()).map_err(|error| unwritable(&self.folder, error))
    }

    /// Where the whole of `file` can be read, if it is here.
    pub fn find(&self, commit: &str, file: &Entry) -> Option<PathBuf> {
        let places = [self.snapshot(commit).join(&file.path), self.folder.join(BLOBS).join(file.blob())];
        places.into_iter().find(|place| place.exists())
    }

    pub fn part(&self, file: &Entry) -> PathBuf {
        self.folder.join(BLOBS).join(format!("{}{PART_ENDING}", file.blob()))
    }

    /// The file whose lock huggingface_hub too holds while it downloads `blob`.
    pub fn lock_path(&self, blob: &str) -> PathBuf {
        self.root.join(".locks").join(&self.folder_name).join(format!("{blob}.lock"))
    }

    /// Has `file` count as a download that has begun.
    pub fn mark(&self, commit: &str, file: &Entry) -> Result<()> {
        let marked = create(&self.marker(commit, file), &format!("{}{PART_ENDING}", file.blob()));
        marked.map_err(|error| unwritable(&self.folder, error))
    }

    fn marker(&self, commit: &str, file: &Entry) -> PathBuf {
        self.folder.join(DOWNLOADING).join(commit).join(&file.path)
    }

    /// Makes `file` appear in the snapshot of `commit`. If its blob is not here, `complete` must make the part whole.
    /// `on_wait` is called if another program is at the same blob.
    pub fn store(
        &self,
        commit: &str,
        file: &Entry,
        on_wait: impl FnOnce(),
        complete: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let unwritable = |error| unwritable(&self.folder, error);
        let link = self.snapshot(commit).join(&file.path);
        let blob = self.folder.join(BLOBS).join(file.blob());
        if link.exists() {
            return Ok(());
        }
        let _lock = lock(&self.lock_path(file.blob()), on_wait).map_err(unwritable)?;
        if link.exists() {
            return Ok(());
        }
        let is_new = !blob.exists();
        if is_new {
            let part = self.part(file);
            make_parent(&part).map_err(unwritable)?;
            self.mark(commit, file)?;
            complete(&part)?;
            retry_while_busy(|| fs::rename(&part, &blob)).map_err(unwritable)?;
        }
        let target = format!("{}{BLOBS}/{}", "../".repeat(file.path.split('/').count() + 1), file.blob());
        make_parent(&link).map_err(unwritable)?;
        // There is at most a link that leads nowhere.
        let _ = fs::remove_file(&link);
        if is_on("HF_HUB_DISABLE_SYMLINKS") || symlink_file(Path::new(&target), &link).is_err() {
            self.place(file, &blob, &link, is_new).map_err(unwritable)?;
        }
        // A marker that is left names no part, and counts for nothing.
        let _ = fs::remove_file(self.marker(commit, file));
        Ok(())
    }

    /// Puts the file itself in a snapshot. A blob that was here before may have other users, so it is copied.
    fn place(&self, file: &Entry, blob: &Path, place: &Path, is_new: bool) -> io::Result<()> {
        if is_new {
            return retry_while_busy(|| fs::rename(blob, place));
        }
        let copy = self.part(file);
        fs::copy(blob, &copy).and_then(|_| retry_while_busy(|| fs::rename(&copy, place)))
    }
}

/// Holds the lock of the file at `path` until the result is dropped.
pub fn lock(path: &Path, on_wait: impl FnOnce()) -> io::Result<File> {
    make_parent(path)?;
    // Windows locks no file that is open only to append.
    let own = retry_while_busy(|| File::options().create(true).read(true).append(true).open(path));
    // In a cache that several users share, the file may be another's.
    let file = own.or_else(|error| File::open(path).or(Err(error)))?;
    // On Windows this lock covers the whole file, and so the byte that huggingface_hub locks there. Any other error is of
    // a file system that has no locks.
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        on_wait();
        file.lock()?;
    }
    Ok(file)
}

pub fn unwritable(path: &Path, error: io::Error) -> anyhow::Error {
    let way_out = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "make room on its disk",
        _ => "set HF_HOME to a folder that you can write to",
    };
    anyhow!("cannot write to {}: {error}\n  {way_out}", path.display())
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Writes a small file, unless there is one.
fn create(path: &Path, contents: &str) -> io::Result<()> {
    match make_parent(path).and_then(|()| File::create_new(path)) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        file => file?.write_all(contents.as_bytes()),
    }
}

/// Writes a small file, unless it has these contents.
fn update(path: &Path, contents: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|held| held == contents) {
        return Ok(());
    }
    make_parent(path).and_then(|()| part::replace(path, contents))
}

/// What is in `folder`. What cannot be listed counts as not cached.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// The paths of the files below `folder`, counted from it. A link to a folder counts as a file.
pub fn files_under(folder: &Path) -> Vec<String> {
    let paths = |entry: fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            true => files_under(&entry.path()).iter().map(|path| format!("{name}/{path}")).collect(),
            false => vec![name],
        }
    };
    fs::read_dir(folder).into_iter().flatten().flatten().flat_map(paths).collect()
}
