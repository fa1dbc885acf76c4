//! Deleting a model from a cache that other programs share. Links are deleted, but followed only within the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use outcore_formats::file_names::stem_of;
use outcore_system::{file_id, retry_while_busy};

use crate::cache::{self, BLOBS, Cache, LISTINGS, Link, REFS, SNAPSHOTS, TREES, files_under};
use crate::inventory::{Version, versions};
use crate::quants::Quants;
use crate::{Name, part};

/// The folders of a repository that only describe its files.
const BOOKKEEPING: [&str; 4] = [REFS, LISTINGS, TREES, ".no_exist"];
/// Marks the `blobs` folder in which huggingface_hub keeps files for all repositories, with the layout's version.
const SHARED_STORE_MARKER: &str = ".huggingface-shared-blobs";

/// Deletes one quant, or without one the whole repository, and gives the bytes freed. First `forget` is shown each
/// GGUF file or folder that will go.
pub fn remove(name: &Name, forget: &mut dyn FnMut(&Path) -> Result<()>) -> Result<u64> {
    let cache = Cache::of(name)?;
    ensure!(cache.folder.exists(), absent(name, "`outcore list` shows what it has"));
    check_inside(&cache, &cache.folder)?;
    let links: Vec<Link> = cache.commits().iter().flat_map(|commit| cache.links(commit)).collect();
    let named = name.quant.map(|quant| named_links(name, quant, &cache)).transpose()?;
    let (going, staying): (Vec<&Link>, Vec<&Link>) =
        links.iter().partition(|link| named.as_ref().is_none_or(|named| named.contains(&link.path)));
    let blobs_of = |links: &[&Link]| links.iter().filter_map(|link| cache.blob(link)).collect::<BTreeSet<_>>();
    let blobs = &blobs_of(&going) - &blobs_of(&staying);
    ensure!(
        !blobs.iter().any(|blob| is_being_downloaded(&cache, blob)),
        "{name} is being downloaded\n  stop that download first"
    );
    if named.is_some() {
        let files = blobs.iter().chain(going.iter().map(|link| &link.path));
        files.filter_map(|file| file.parent()).try_for_each(|folder| check_inside(&cache, folder))?;
    }

    going.iter().filter(|link| stem_of(&link.name).is_some()).try_for_each(|link| forget(&link.path))?;
    let shared: Vec<PathBuf> = blobs.iter().filter_map(|blob| shared_blob(&cache, blob)).collect();
    let freed = match named {
        Some(_) => remove_files(&cache, &blobs, &going)?,
        None => {
            forget(&cache.folder)?;
            remove_folder(&cache.folder)?
        }
    };
    Ok(freed + shared.iter().map(|blob| sweep(&cache, blob).map_err(undeletable(blob))).sum::<Result<u64>>()?)
}

/// The files of the GGUF that `quant` names and of the drafters that only it uses, in each version of the main branch.
fn named_links(name: &Name, quant: &str, cache: &Cache) -> Result<BTreeSet<PathBuf>> {
    let versions = versions(cache);
    let mut nearest = None;
    for version in &versions {
        let quants = Quants::new(name.repo, &version.known);
        let Some(gguf) = quants.pick(quant)? else { continue };
        let links = versions.iter().flat_map(|version| &version.links).filter(|link| gguf.has_file(&link.name));
        let paths: BTreeSet<PathBuf> = links.map(|link| link.path.clone()).collect();
        match paths.is_empty() {
            true => {}
            false if gguf.is_spelled_by(quant) => {
                let drafters = versions.iter().flat_map(|version| drafters_only_of(&gguf.stem, name, version));
                return Ok(paths.into_iter().chain(drafters).collect());
            }
            false => nearest = Some(format!("its nearest quant is {}", quants.names([gguf]))),
        }
    }
    Err(absent(name, nearest.as_deref().unwrap_or("`outcore list` shows what it has")))
}

fn drafters_only_of(model: &str, name: &Name, version: &Version) -> Vec<PathBuf> {
    let users = version.users_of_drafters(&Quants::new(name.repo, &version.known));
    let is_its_own =
        |link: &&Link| stem_of(&link.name).and_then(|stem| users.get(stem)).is_some_and(|all| *all == [model]);
    version.links.iter().filter(is_its_own).map(|link| link.path.clone()).collect()
}

fn remove_files(cache: &Cache, blobs: &BTreeSet<PathBuf>, links: &[&Link]) -> Result<u64> {
    let whole = links.iter().filter(|link| !link.is_partial).map(|link| &link.path);
    let freed = total_size(blobs.iter().chain(whole));
    // Blobs go first: if we are stopped, the links that are left let `rm` find the rest.
    for blob in blobs {
        delete(blob)?;
        delete(&part::record(blob))?;
    }
    links.iter().try_for_each(|link| delete(&link.path))?;
    // Anything else is some program's. While that downloads, it also needs the folders that it has made.
    let is_bookkeeping = |file: &String| file.split_once('/').is_some_and(|(folder, _)| BOOKKEEPING.contains(&folder));
    if files_under(&cache.folder).iter().all(is_bookkeeping) {
        remove_folder(&cache.folder)?;
    }
    Ok(freed)
}

fn remove_folder(folder: &Path) -> Result<u64> {
    let holds_data = |file: &String| {
        [BLOBS, SNAPSHOTS].iter().any(|kind| Path::new(file).starts_with(kind)) && !file.ends_with(part::RECORD_ENDING)
    };
    let bytes = total_size(files_under(folder).into_iter().filter(holds_data).map(|file| folder.join(file)));
    retry_while_busy(|| fs::remove_dir_all(folder)).map_err(undeletable(folder))?;
    Ok(bytes)
}

/// The file in huggingface_hub's shared store that `blob` is a link to.
fn shared_blob(cache: &Cache, blob: &Path) -> Option<PathBuf> {
    let store = cache.root.canonicalize().ok()?.join(BLOBS);
    let is_known_layout = fs::read_to_string(store.join(SHARED_STORE_MARKER)).ok()?.trim() == "1";
    blob.canonicalize().ok().filter(|file| is_known_layout && file.starts_with(&store))
}

/// Deletes a file of the shared store, unless a link that its `.refs` file lists still leads to it.
fn sweep(cache: &Cache, blob: &Path) -> io::Result<u64> {
    let _lock = cache::lock(&blob.with_extension("lock"), || ())?;
    let manifest = blob.with_extension("refs");
    let leads_here = |link: &str| match cache.root.join(link).canonicalize() {
        Ok(target) => target == blob,
        Err(error) => error.kind() != ErrorKind::NotFound,
    };
    if !fs::read_to_string(&manifest).is_ok_and(|links| !links.lines().any(leads_here)) {
        return Ok(0);
    }
    let bytes = size(blob);
    fs::remove_file(blob).and_then(|()| fs::remove_file(manifest)).map(|()| bytes)
}

fn is_being_downloaded(cache: &Cache, blob: &Path) -> bool {
    let lock = File::open(cache.lock_path(&blob.file_stem().unwrap_or_default().to_string_lossy()));
    lock.is_ok_and(|lock| matches!(lock.try_lock(), Err(TryLockError::WouldBlock)))
}

fn check_inside(cache: &Cache, folder: &Path) -> Result<()> {
    let real = folder.canonicalize()?;
    if !real.starts_with(cache.root.canonicalize()?) {
        bail!("{} leads out of the cache\n  delete what you want in {} yourself", folder.display(), real.display());
    }
    Ok(())
}

/// The file need not exist.
fn delete(file: &Path) -> Result<()> {
    match retry_while_busy(|| fs::remove_file(file)) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(undeletable(file)(error)),
        _ => Ok(()),
    }
}

/// A link has no size, and a part has none in its holes.
fn size(file: &Path) -> u64 {
    if file.symlink_metadata().is_ok_and(|about| about.is_file()) { part::held(file).bytes() } else { 0 }
}

/// A file with several hard links counts once.
fn total_size(files: impl Iterator<Item = impl AsRef<Path>>) -> u64 {
    let sized = files.filter_map(|file| Some((file_id(file.as_ref()).ok()?, size(file.as_ref()))));
    sized.filter(|&(_, bytes)| bytes > 0).collect::<BTreeMap<_, _>>().values().sum()
}

fn absent(name: &Name, way_out: &str) -> anyhow::Error {
    anyhow!("the Hugging Face cache has no {name}\n  {way_out}")
}

fn undeletable(path: &Path) -> impl Fn(io::Error) -> anyhow::Error {
    move |error| {
        anyhow!("cannot delete {}: {error}\n  check its permissions, and that no program has it open", path.display())
    }
}
