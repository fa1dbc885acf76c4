//! Which GGUF files are the drafters of a model, by their names and sizes. Folders and repositories share this rule.
//!
//! A drafter has a mark such as `mtp-` in its name. It lies in the model's folder, above the folder of the model's quant,
//! or in a folder such as `MTP` within either. It belongs to the model of the same name, apart from marks, block types
//! and punctuation. Where there is only one model, it may have just a part of that name, or none.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::file_names::{SIDECARS, VARIANTS, block_type, files_of, split_shard, type_position, words};

#[cfg(test)]
mod tests;

/// The words that mark the drafters that can run.
const MARKS: [(&str, Kind); 5] = [
    ("MTP", Kind::Mtp),
    ("ASSISTANT", Kind::Mtp),
    ("DFLASH", Kind::DFlash),
    ("DFLASH2", Kind::DFlash),
    ("EAGLE3", Kind::Eagle3),
];
/// Words that do not tell one model from another.
const FILLERS: [&str; 7] = ["GGUF", "IMATRIX", "KQUANT", "MODEL", "QAT", "SHARED", "SPLIT"];
/// A drafter of fewer bits guesses worse, and one of more only takes memory and time.
const LEAST_BITS: u64 = 4;
const MOST_BITS: u64 = 8;

/// In llama.cpp's order of preference.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Mtp,
    DFlash,
    Eagle3,
}

/// The drafters of the GGUF model at `model`, the best first, each by its first file. No file is opened.
///
/// A symbolic link counts by its own name and place, as in Hugging Face's cache. A folder of safetensors has none.
pub fn drafters_beside(model: &Path) -> Vec<PathBuf> {
    let search = || {
        let model = std::path::absolute(model).ok().filter(|model| model.is_file())?;
        let folder = model.parent()?;
        let name = model.file_name()?.to_str()?;
        let (root, name, depth) = match folder.file_name().and_then(|name| name.to_str()) {
            Some(quant) if is_quant_folder(quant) => (folder.parent()?, format!("{quant}/{name}"), 2),
            _ => (folder, name.into(), 1),
        };
        let path = |file: &str| file.split('/').fold(root.to_owned(), |path, part| path.join(part));
        let size = |file: &str| path(file).metadata().ok().filter(|about| about.is_file()).map(|about| about.len());
        let drafters = drafters_among(&name, &ggufs_under(root, depth), &size).into_iter();
        Some(drafters.filter(|files| total(files, &size).is_some()).map(|files| path(&files[0])).collect())
    };
    search().unwrap_or_default()
}

/// The drafters of `model` among `files`, the best first, each with all its shards. Paths have `/` between their parts.
pub fn drafters_among(model: &str, files: &[String], size: &dyn Fn(&str) -> Option<u64>) -> Vec<Vec<String>> {
    let Some(model) = Named::new(model).filter(|model| !model.starts_with_mark) else { return Vec::new() };
    let all = all_named(files);
    let is_other_model = |other: &&Named| match other.kind {
        _ if other.starts_with_mark || other.is_other_sidecar => false,
        Some(_) => !model.has_within_name(other),
        None => other.name != model.name,
    };
    let other_models: Vec<&Named> = all.iter().filter(is_other_model).collect();
    let is_only_model = |drafter: &Named| !other_models.iter().any(|other| other.reaches(drafter));
    let belongs = |drafter: &&Named| {
        drafter.is_drafter()
            && drafter.stem != model.stem
            && model.reaches(drafter)
            && (model.has_same_name(drafter) || (model.has_within_name(drafter) && is_only_model(drafter)))
            && (drafter.starts_with_mark || drafter.is_much_smaller(&model, size))
    };
    let mut drafters: Vec<&Named> = all.iter().filter(belongs).collect();
    drafters.sort_by_cached_key(|drafter| {
        let other_words = drafter.words.symmetric_difference(&model.words).count();
        (!model.has_same_name(drafter), drafter.kind, drafter.distance_from(model.bits), other_words)
    });
    drafters.into_iter().map(Named::files).collect()
}

/// The drafters among `files`, the best first, if there is no model among them and all are for the same one.
pub fn drafters_alone(files: &[String]) -> Vec<Vec<String>> {
    let mut all = all_named(files);
    all.retain(|named| !named.is_other_sidecar);
    if !all.iter().all(|named| named.is_drafter() && named.name == all[0].name) {
        return Vec::new();
    }
    all.sort_by_key(|drafter| (drafter.kind, drafter.distance_from(None), drafter.words.len()));
    all.iter().map(Named::files).collect()
}

/// Whether the name of `file` starts with a drafter's mark, so that it cannot be a whole model's.
pub fn is_named_as_drafter(file: &str) -> bool {
    Named::new(file).is_some_and(|named| named.starts_with_mark)
}

/// What the path of a GGUF says.
struct Named<'a> {
    stem: &'a str,
    shards: Option<u16>,
    folder: &'a str,
    words: BTreeSet<String>,
    /// The model that it is, or that it drafts for.
    name: Vec<String>,
    /// The same without its maker, which some put first, as in `google_gemma-4`.
    short_name: Option<Vec<String>>,
    /// By a mark in its name, or else by its folder.
    kind: Option<Kind>,
    starts_with_mark: bool,
    /// It is a projector, an adapter, a drafter that cannot run, or the like.
    is_other_sidecar: bool,
    /// Of its block type.
    bits: Option<u64>,
}

impl<'a> Named<'a> {
    fn new(file: &'a str) -> Option<Self> {
        let (stem, shards) = split_shard(file)?;
        let (folder, own) = split_last(stem);
        let first = words(own).next().unwrap_or_default();
        let bits = |kind: &str| kind.split(|each: char| !each.is_ascii_digit()).find_map(|digits| digits.parse().ok());
        Some(Self {
            stem,
            shards,
            folder,
            words: words(own).collect(),
            name: model_name(own),
            short_name: own.split_once('_').map(|(_, rest)| model_name(rest)),
            kind: words(own).find_map(|word| kind_of(&word)).or(kind_of(split_last(folder).1)),
            starts_with_mark: kind_of(&first).is_some() && first != "ASSISTANT",
            is_other_sidecar: words(own).any(|word| SIDECARS.contains(&word.as_str()) && kind_of(&word).is_none()),
            bits: block_type(own).and_then(bits).filter(|bits| (1..=64).contains(bits)),
        })
    }

    fn files(&self) -> Vec<String> {
        files_of(self.stem, self.shards)
    }

    fn is_drafter(&self) -> bool {
        self.kind.is_some() && !self.is_other_sidecar
    }

    /// Whether `drafter` lies where this model looks for one.
    fn reaches(&self, drafter: &Named) -> bool {
        let (above, own) = split_last(self.folder);
        let is_home = |folder: &str| folder == self.folder || (folder == above && is_quant_folder(own));
        let (above_drafter, drafters_own) = split_last(drafter.folder);
        is_home(drafter.folder) || (is_home(above_drafter) && kind_of(drafters_own).is_some())
    }

    fn has_same_name(&self, other: &Named) -> bool {
        let is_name_of = |one: &Named, other: &Named| {
            !one.name.is_empty() && (one.name == other.name || Some(&one.name) == other.short_name.as_ref())
        };
        is_name_of(self, other) || is_name_of(other, self)
    }

    fn has_within_name(&self, other: &Named) -> bool {
        other.name.is_empty() || self.name.windows(other.name.len()).any(|part| part == other.name)
    }

    /// Tells a drafter from a whole model such as `Big-27B-MTP-Q2_K`, which is small only by its block type.
    fn is_much_smaller(&self, model: &Named, size: &dyn Fn(&str) -> Option<u64>) -> bool {
        let [own_bits, models_bits] = [self, model].map(|named| named.bits.unwrap_or(MOST_BITS));
        let sizes = total(&self.files(), size).zip(total(&model.files(), size));
        sizes.is_some_and(|(own, models)| own.saturating_mul(own_bits.max(models_bits)) / own_bits < models / 2)
    }

    /// How badly its block type suits a model of so many bits. A drafter that names no type is its maker's choice.
    fn distance_from(&self, models_bits: Option<u64>) -> u64 {
        let best = models_bits.unwrap_or(MOST_BITS).clamp(LEAST_BITS, MOST_BITS);
        match self.bits {
            None => 1,
            Some(bits @ LEAST_BITS..=MOST_BITS) => 2 * bits.abs_diff(best),
            Some(bits) => 2 * MOST_BITS + bits.abs_diff(LEAST_BITS),
        }
    }
}

/// Each GGUF once, in an order that does not depend on that of `files`.
fn all_named(files: &[String]) -> Vec<Named<'_>> {
    let mut all: Vec<Named> = files.iter().filter_map(|file| Named::new(file)).collect();
    all.sort_by_key(|named| (named.stem, named.shards));
    all.dedup_by_key(|named| (named.stem, named.shards));
    all
}

/// A file's name without marks and block types, as runs of letters and of digits: `Step3.7` is `Step-3.7`.
fn model_name(text: &str) -> Vec<String> {
    let untyped = text.split(['-', '.']).map(|part| &part[..type_position(part).unwrap_or(part.len())]);
    let tells = |word: &String| {
        kind_of(word).is_none() && !VARIANTS.contains(&word.as_str()) && !FILLERS.contains(&word.as_str())
    };
    let runs = |word: String| {
        let letters: Vec<char> = word.chars().collect();
        letters.chunk_by(|one, next| one.is_numeric() == next.is_numeric()).map(String::from_iter).collect::<Vec<_>>()
    };
    untyped.flat_map(words).filter(tells).flat_map(runs).collect()
}

fn kind_of(word: &str) -> Option<Kind> {
    MARKS.iter().find(|(mark, _)| mark.eq_ignore_ascii_case(word)).map(|&(_, kind)| kind)
}

fn is_quant_folder(name: &str) -> bool {
    type_position(name).is_some()
}

/// The folder of `path`, and its last part.
fn split_last(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

fn total(files: &[String], size: &dyn Fn(&str) -> Option<u64>) -> Option<u64> {
    files.iter().try_fold(0, |sum: u64, file| Some(sum.saturating_add(size(file)?)))
}

/// The GGUF files in `folder`, and down to `depth` in its folders of quants and of drafters.
fn ggufs_under(folder: &Path, depth: usize) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let files = |name: String| match split_shard(&name) {
        Some(_) => vec![name],
        None if depth > 0 && (is_quant_folder(&name) || kind_of(&name).is_some()) => {
            ggufs_under(&folder.join(&name), depth - 1).iter().map(|file| format!("{name}/{file}")).collect()
        }
        None => Vec::new(),
    };
    entries.filter_map(|entry| entry.file_name().into_string().ok()).flat_map(files).collect()
}
