//! Saving and restoring a request, and the files of the disk cache.

use std::fs;
use std::path::{Path, PathBuf};

use outcore::{Bytes, Engine, Generation, Options, Request, Restored, Sampling, SequenceId};
use tempfile::TempDir;

use crate::fixtures::*;

pub fn sampled(prompt: &[u32], tokens: usize) -> Request {
    let sampling = Sampling { seed: 11, temperature: 2.0, repeat_penalty: 1.3, ..Sampling::default() };
    Request { sampling, top_logprobs: 3, ..greedy(prompt, tokens) }
}

/// A request that is saved after so many steps.
pub fn saved_after(engine: &mut Engine, request: Request, steps: usize) -> (SequenceId, Vec<u8>) {
    let (id, mut state) = (engine.sequence().unwrap(), Vec::new());
    engine.submit(id, request).unwrap();
    (0..steps).for_each(|_| drop(engine.step().unwrap()));
    engine.save(id, &mut state).unwrap();
    (id, state)
}

pub fn to_the_end(engine: &mut Engine, id: SequenceId) -> impl PartialEq + std::fmt::Debug + use<> {
    while engine.is_running(id) {
        engine.step().unwrap();
    }
    let Generation { text, tokens, top_logprobs, stop, logits_digest, .. } = engine.finish(id).unwrap();
    engine.release(id);
    (text, tokens, top_logprobs, stop, logits_digest)
}

pub fn restore(engine: &mut Engine, mut state: &[u8]) -> SequenceId {
    let Restored::Sequence(id) = engine.restore(&mut state).unwrap() else { panic!("this was a sequence") };
    assert!(state.is_empty());
    id
}

pub fn with_cache(folder: &TempDir) -> Options {
    Options { cache_dir: Some(folder.path().into()), disk: Some(Bytes::mib(64)), ..cpu() }
}

/// From the last used on.
pub fn page_files(folder: &Path) -> Vec<PathBuf> {
    let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        list(folder.join("context-1")).flat_map(list).filter(|it| it.extension().is_none()).collect();
    files.sort_by_key(|file| std::cmp::Reverse(fs::metadata(file).unwrap().modified().unwrap()));
    files
}
