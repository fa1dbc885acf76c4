//! The download of one model: what can rule it out comes first, and the weights come last.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use outcore_system::{Bytes, free_space};

use crate::cache::{BLOBS, Cache, unwritable};
use crate::choose::{self, CONFIG, Chosen};
use crate::preview::Preview;
use crate::remote::{Entry, Remote};
use crate::{Frontend, Name, Progress, Pulled, part, transfer, unchanged};

pub struct Download<'a> {
    pub name: &'a Name<'a>,
    pub remote: &'a Remote<'a>,
    pub cache: &'a Cache,
    pub frontend: &'a dyn Frontend,
}

impl Download<'_> {
    pub fn run(&self) -> Result<Pulled> {
        let Self { name, remote, cache, frontend } = *self;
        let paths = remote.paths();
        let snapshot = cache.snapshot(remote.commit());
        let preview = Preview::new(remote, &cache.root)?;
        let add_small = |path: &str| remote.file(path).and_then(|file| preview.add_whole(&file, self.cached(&file)));
        let chosen = choose::choose(name, &paths, &snapshot, add_small)?;
        chosen.note(name).inspect(|note| frontend.note(note));

        let entries = |paths: &[String]| paths.iter().map(|path| remote.file(path)).collect::<Result<Vec<_>>>();
        let small = entries(&[&chosen.required[..], &chosen.optional].concat())?;
        let weights = entries(&chosen.weights)?;
        let lacking = weights.iter().filter(|file| self.cached(file).is_none());
        let older: BTreeMap<&str, PathBuf> =
            lacking.filter_map(|file| Some((&*file.path, unchanged::find(cache, file, frontend)?))).collect();
        let total = self.lacking_bytes(small.iter().chain(&weights).filter(|file| !older.contains_key(&*file.path)));
        self.check_room(total)?;
        if weights.iter().any(|file| self.cached(file).is_none()) {
            self.check_model(&preview, &chosen, &small, &weights)?;
        }

        cache.begin(remote.commit(), &paths)?;
        let mut done = 0;
        // The weights come last, so that a model which has them all has its optional files too.
        for file in &small {
            done += self.store(file, preview.copy_of(file), &|_| ())?;
        }
        // A long download is often ended by a signal, which would leave the folder behind.
        drop(preview);
        for file in &weights {
            if let Some(older) = older.get(&*file.path) {
                let adopt = |part: &Path| unchanged::adopt(older, part).map_err(|error| unwritable(part, error));
                cache.store(remote.commit(), file, || self.note_wait(file), adopt)?;
                continue;
            }
            done += self
                .store(file, None, &|new| frontend.progress(&Progress { file: &file.path, done: done + new, total }))?;
        }
        cache.adopt(remote.commit())?;
        Ok(Pulled { path: chosen.path_in(&snapshot), downloaded_bytes: done })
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
        weights.iter().try_for_each(|file| preview.add_header(file))?;
        self.frontend.check_model(&chosen.path_in(preview.folder())).map_err(refused)
    }
}
