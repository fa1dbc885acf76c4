//! The download of one model and its drafter: what can rule it out comes first, and the weights come last.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use outcore_system::{Bytes, free_space};

use crate::cache::{BLOBS, Cache, unwritable};
use crate::choose::{self, CONFIG, Chosen, Wanted};
use crate::drafters::Search;
use crate::preview::Preview;
use crate::remote::{Entry, Remote};
use crate::{Frontend, Name, Progress, Pulled, part, transfer, unchanged};

pub struct Download<'a> {
    pub name: &'a Name<'a>,
    pub wanted: Wanted,
    pub remote: &'a Remote<'a>,
    pub cache: &'a Cache,
    pub frontend: &'a dyn Frontend,
}

/// The files of a model's weights, or of a drafter's.
struct Weights {
    files: Vec<Entry>,
    /// By their paths, the files that an older snapshot holds, and where.
    older: BTreeMap<String, PathBuf>,
    /// What has yet to be downloaded.
    lacking_bytes: u64,
}

impl Download<'_> {
    pub fn run(&self) -> Result<Pulled> {
        let Self { name, wanted, remote, cache, frontend } = *self;
        let paths = remote.paths();
        let snapshot = cache.snapshot(remote.commit());
        let preview = Preview::new(remote, &cache.root)?;
        let add_small = |path: &str| remote.file(path).and_then(|file| preview.add_whole(&file, self.cached(&file)));
        let chosen = choose::choose(name, wanted, &paths, &snapshot, add_small)?;
        chosen.note(name).inspect(|note| frontend.note(note));

        let small = remote.files(&[&chosen.required[..], &chosen.optional].concat())?;
        let weights = self.weights(remote.files(&chosen.weights)?);
        let models_bytes = self.lacking_bytes(small.iter()).saturating_add(weights.lacking_bytes);
        self.check_room(models_bytes)?;
        let first_lacking = weights.files.iter().find(|file| self.cached(file).is_none());
        if first_lacking.is_some() {
            self.check_model(&preview, &chosen, &small, &weights.files)?;
        }
        let drafter = self.drafter(&preview, &weights.files, models_bytes).unwrap_or_else(|error| {
            self.note_no_drafter(&preview.rename_in(anyhow!("{error:#}"), &name.id()));
            None
        });

        cache.begin(remote.commit(), &paths)?;
        let mut done = 0;
        // The model's weights come last, so that a model which has them all has its other files too. A download that is
        // stopped in any of those is then resumed by any command.
        for file in &small {
            done += self.store(file, preview.copy_of(file), &|_| ())?;
        }
        // A long download is often ended by a signal, which would leave the folder behind.
        drop(preview);
        let mut total = models_bytes;
        if let Some(drafter) = drafter {
            // Until its own weights start, nothing else would show the model to `list` and `rm`.
            first_lacking.map_or(Ok(()), |file| cache.mark(remote.commit(), file))?;
            let with_drafter = total.saturating_add(drafter.lacking_bytes);
            let store = |remote: Remote| Download { remote: &remote, ..*self }.store_all(&drafter, done, with_drafter);
            match remote.apart().and_then(store) {
                Ok(bytes) => {
                    done += bytes;
                    total = with_drafter;
                }
                Err(error) => self.note_no_drafter(&error),
            }
        }
        done += self.store_all(&weights, done, total)?;
        cache.adopt(remote.commit())?;
        Ok(Pulled { path: chosen.path_in(&snapshot), downloaded_bytes: done })
    }

    fn weights(&self, files: Vec<Entry>) -> Weights {
        let find = |file: &Entry| Some((file.path.clone(), unchanged::find(self.cache, file, self.frontend)?));
        let older: BTreeMap<_, _> = files.iter().filter(|file| self.cached(file).is_none()).filter_map(find).collect();
        let lacking_bytes = self.lacking_bytes(files.iter().filter(|file| !older.contains_key(&file.path)));
        Weights { files, older, lacking_bytes }
    }

    /// The drafter to fetch with `model`, of which `models_bytes` have yet to be downloaded.
    fn drafter(&self, preview: &Preview, model: &[Entry], models_bytes: u64) -> Result<Option<Weights>> {
        let Self { wanted, remote, cache, frontend, .. } = *self;
        if wanted != Wanted::ModelAndDrafter || model.is_empty() {
            return Ok(None);
        }
        let Some(files) = (Search { remote, cache, preview, frontend }).best(model)? else { return Ok(None) };
        let drafter = self.weights(files);
        self.check_room(models_bytes.saturating_add(drafter.lacking_bytes))?;
        Ok(Some(drafter))
    }

    fn note_no_drafter(&self, error: &anyhow::Error) {
        let Self { name, frontend, .. } = self;
        let error = error.to_string();
        let cause = error.lines().next().unwrap_or_default();
        frontend.note(&format!("{name} comes without its drafter: {cause}; `outcore pull {name}` tries again"));
    }

    /// Puts `weights` in the cache, when `before` of the `total` bytes have arrived. Gives the bytes that it downloaded.
    fn store_all(&self, weights: &Weights, before: u64, total: u64) -> Result<u64> {
        let mut done = before;
        for file in &weights.files {
            if let Some(older) = weights.older.get(&file.path) {
                let adopt = |part: &Path| unchanged::adopt(older, part).map_err(|error| unwritable(part, error));
                self.cache.store(self.remote.commit(), file, || self.note_wait(file), adopt)?;
                continue;
            }
            let progress = |new| self.frontend.progress(&Progress { file: &file.path, done: done + new, total });
            done += self.store(file, None, &progress)?;
        }
        Ok(done - before)
    }

    /// Puts `file` in the cache, from a `copy` that was just fetched if there is one. `progress` is told the bytes
    /// downloaded for it, which are also the result.
    fn store(&self, file: &Entry, copy: Option<PathBuf>, progress: &dyn Fn(u64)) -> Result<u64> {
        let on_wait = || self.note_wait(file);
        let mut downloaded = 0;
        self.cache.store(self.remote.commit(), file, on_wait, |part| {
            if let Some(copy) = copy {
                downloaded = fs::copy(copy, part).map_err(|error| unwritable(part, error))?;
            }
            let resumed = part::held(part).bytes();
            downloaded += transfer::download(self.remote, file, part, &|held| progress(held.saturating_sub(resumed)))?;
            Ok(())
        })?;
        Ok(downloaded)
    }

    fn note_wait(&self, file: &Entry) {
        self.frontend.note(&format!("waiting for another program that is downloading {}", file.path));
    }

    fn cached(&self, file: &Entry) -> Option<PathBuf> {
        self.cache.find(self.remote.commit(), file)
    }

    /// A blob that several of `files` share counts once.
    fn lacking_bytes<'f>(&self, files: impl Iterator<Item = &'f Entry>) -> u64 {
        let lacking = |file: &Entry| file.size.saturating_sub(part::held(&self.cache.part(file)).bytes());
        let by_blob = files.filter(|file| self.cached(file).is_none()).map(|file| (file.blob(), lacking(file)));
        by_blob.collect::<BTreeMap<_, _>>().into_values().fold(0, u64::saturating_add)
    }

    fn check_room(&self, needed: u64) -> Result<()> {
        match free_space(&self.cache.folder.join(BLOBS)) {
            Some(free) if free.0 < needed => bail!(
                "the disk has no room for it: it needs {} in {}, where {free} is free\n  \
                 make room, choose a smaller quant, or set HF_HOME to a folder on a larger disk",
                Bytes(needed),
                self.cache.root.display()
            ),
            _ => Ok(()),
        }
    }

    /// Refuses a model that would not load.
    fn check_model(&self, preview: &Preview, chosen: &Chosen, small: &[Entry], weights: &[Entry]) -> Result<()> {
        let refused = |error| preview.rename_in(error, &self.name.id());
        for file in small {
            preview.add_whole(file, self.cached(file))?;
            if file.path == CONFIG {
                self.frontend.check_config(preview.folder()).map_err(refused)?;
            }
        }
        preview.add_headers(weights)?;
        self.frontend.check_model(&chosen.path_in(preview.folder())).map_err(refused)
    }
}
