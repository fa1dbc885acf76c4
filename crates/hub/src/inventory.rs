//! The models that the Hugging Face cache holds, and which of them a name means.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use outcore_formats::drafters_among;
use outcore_formats::file_names::{files_of, split_shard, stem_of};
use outcore_system::file_id;

use crate::cache::{Cache, Link, REFS, entries, files_under};
use crate::choose::{self, Chosen, Wanted};
use crate::drafters::has_own_block;
use crate::environment::cache_folder;
use crate::quants::Quants;
use crate::{Name, part};

/// What the cache has of one commit of the main branch.
pub struct Version {
    pub snapshot: PathBuf,
    pub links: Vec<Link>,
    /// All paths that are known of this version and of newer ones. A name is read against these, and not against what
    /// happens to be here, so that no other file stands in for one that is yet to be downloaded.
    pub known: Vec<String>,
    /// Whether the hub's own list is among them.
    pub is_listed: bool,
    /// The paths of this version alone.
    own: BTreeSet<String>,
}

/// The cached versions, the newest first. A quant stays in its snapshot when another brings a newer one. Snapshots that
/// only another branch or a tag names are left out.
pub fn versions(cache: &Cache) -> Vec<Version> {
    let refs = cache.folder.join(REFS);
    let named = |name: &str| Some(fs::read_to_string(refs.join(name)).ok()?.trim().to_owned());
    let branches: Vec<String> = files_under(&refs).iter().filter_map(|name| named(name)).collect();
    let mut older: Vec<String> = cache.commits().into_iter().filter(|commit| !branches.contains(commit)).collect();
    older.sort_by_key(|commit| Reverse(cache.snapshot(commit).metadata().and_then(|about| about.modified()).ok()));

    let mut known = BTreeSet::new();
    let mut is_listed = false;
    let version = |commit: String| {
        let links = cache.links(&commit);
        let listing = cache.listing(&commit);
        is_listed |= listing.is_some();
        let own: BTreeSet<String> =
            links.iter().map(|link| link.name.clone()).chain(listing.unwrap_or_default()).collect();
        known.extend(own.iter().cloned());
        Version { snapshot: cache.snapshot(&commit), links, known: known.iter().cloned().collect(), is_listed, own }
    };
    let main = named("main").filter(|commit| cache.commits().contains(commit));
    main.into_iter().chain(older).map(version).collect()
}

/// A model of which the cache has all that it takes to open it.
pub struct Found {
    pub path: PathBuf,
    /// How it may differ from what was asked for.
    pub notes: Vec<String>,
}

pub fn find(name: &Name, wanted: Wanted, versions: &[Version]) -> Option<Found> {
    versions.iter().find_map(|version| version.find(name, wanted))
}

impl Version {
    /// For each cached drafter, whole or not, the cached quants that use it. All go by their stems.
    pub fn users_of_drafters(&self, quants: &Quants) -> BTreeMap<&str, Vec<&str>> {
        let cached: BTreeMap<&str, Option<u16>> =
            self.links.iter().filter_map(|link| split_shard(&link.name)).collect();
        let first_file = |stem: &str| files_of(stem, cached[stem]).swap_remove(0);

        let mut users: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for (&model, _) in quants.listed().filter_map(|gguf| cached.get_key_value(gguf.stem.as_str())) {
            let drafters = self.drafters_of(&first_file(model));
            for (&drafter, _) in drafters.iter().filter_map(|paths| cached.get_key_value(stem_of(&paths[0])?)) {
                users.entry(drafter).or_default().push(model);
            }
        }
        let drafters: Vec<&str> = users.keys().copied().collect();
        let needs_one = |model: &&str| !has_own_block(&self.snapshot.join(first_file(model)));
        for models in users.values_mut() {
            // A drafter whose mark is inside its name has been taken for a model above.
            models.retain(|model| !drafters.contains(model));
            models.dedup();
            // If none needs it, it was fetched by name, and stays as long as any of them.
            if models.len() > 1 && models.iter().any(needs_one) {
                models.retain(needs_one);
            }
        }
        users.retain(|_, models| !models.is_empty());
        users
    }

    fn find(&self, name: &Name, wanted: Wanted) -> Option<Found> {
        // Which files a folder needs is for its own version to say.
        let is_folder = name.quant.is_none() && self.own.iter().any(|file| choose::marks_safetensors(file));
        let files = if is_folder { &self.own.iter().cloned().collect() } else { &self.known };
        let chosen = choose::choose(name, wanted, files, &self.snapshot, |file| Ok(self.snapshot.join(file))).ok()?;
        let Chosen { required, optional, weights, stand_in } = &chosen;
        let is_here = |file: &&String| self.snapshot.join(file).exists();
        // Only the hub's list can tell that there is no plain quant beside a variant.
        let is_named = stand_in.is_none() || self.is_listed || name.quant.is_none();
        if !is_named || !required.iter().chain(weights).all(|file| is_here(&file)) {
            return None;
        }
        let lacking = optional.iter().filter(|file| !is_here(file));
        let lacking = lacking.map(|file| format!("the cache lacks {file} of {name}; `outcore pull {name}` fetches it"));
        let file = weights.first()?;
        let quant = name.quant.unwrap_or_default();
        let is_doubtful = !self.is_listed && Quants::new(name.repo, files).is_offshoot(file, quant);
        let doubt = is_doubtful.then(|| {
            format!("{name} is taken to be the cached {}; `outcore pull {name}` asks the hub", file.escape_debug())
        });
        let drafter = (wanted == Wanted::ModelAndDrafter && self.lacks_drafter(file))
            .then(|| format!("the cache lacks the drafter of {name}; `outcore pull {name}` fetches it"));
        Some(Found {
            path: chosen.path_in(&self.snapshot),
            notes: chosen.note(name).into_iter().chain(doubt).chain(lacking).chain(drafter).collect(),
        })
    }

    /// Whether the GGUF `model` has drafters on the hub, and neither one here nor a block of its own.
    fn lacks_drafter(&self, model: &str) -> bool {
        let drafters = self.drafters_of(model);
        let is_whole = |files: &Vec<String>| files.iter().all(|file| self.snapshot.join(file).exists());
        !drafters.is_empty() && !drafters.iter().any(is_whole) && !has_own_block(&self.snapshot.join(model))
    }

    fn drafters_of(&self, model: &str) -> Vec<Vec<String>> {
        let size = |file: &str| Some(self.snapshot.join(file).metadata().ok()?.len());
        drafters_among(model, &Vec::from_iter(self.own.iter().cloned()), &size)
    }
}

/// A model of which the cache has all or part.
pub struct CachedModel {
    /// The name that finds or removes this model.
    pub name: String,
    /// The size of all its versions together. A drafter counts with the first of the quants that use it.
    pub bytes: u64,
    /// The GGUF file or folder to open, or `None` while part of the model is missing.
    pub path: Option<PathBuf>,
}

/// The cached models, sorted by name. Repositories with neither safetensors nor GGUF weights are left out.
pub fn list() -> Result<Vec<CachedModel>> {
    let mut held = Vec::new();
    for folder in entries(&cache_folder()?) {
        let id = folder.file_name().and_then(|name| name.to_str()?.strip_prefix("models--"));
        let id = id.unwrap_or_default().replacen("--", "/", 1);
        if let Some(name) = Name::parse(&id).filter(|name| name.quant.is_none()) {
            held.extend(models(name, &Cache::of(&name)?));
        }
    }
    held.sort_by_key(|model| model.name.to_lowercase());
    Ok(held)
}

fn models(repository: Name, cache: &Cache) -> Vec<CachedModel> {
    let versions = versions(cache);
    let mut by_quant: BTreeMap<Option<String>, Vec<&Link>> = BTreeMap::new();
    for version in &versions {
        if version.links.iter().any(|link| choose::marks_safetensors(&link.name)) {
            by_quant.entry(None).or_default().extend(version.links.iter().filter(|link| stem_of(&link.name).is_none()));
        }
        let quants = Quants::new(repository.repo, &version.known);
        let users = version.users_of_drafters(&quants);
        let counts_with = |link: &Link, model: &str| {
            stem_of(&link.name).is_some_and(|stem| users.get(stem).map_or(stem, |models| models[0]) == model)
        };
        for gguf in quants.listed() {
            for link in version.links.iter().filter(|link| counts_with(link, &gguf.stem)) {
                by_quant.entry(Some(quants.name_of(gguf).into())).or_default().push(link);
            }
        }
    }
    let describe = |(quant, links): (Option<String>, Vec<&Link>)| {
        let name = Name { quant: quant.as_deref(), ..repository };
        // The name alone may stand for a GGUF of the repository, if that one is whole.
        let path = find(&name, Wanted::Model, &versions)
            .map(|found| found.path)
            .filter(|path| quant.is_some() || path.is_dir());
        CachedModel { name: name.to_string(), bytes: bytes(cache, &links), path }
    };
    by_quant.into_iter().map(describe).collect()
}

/// What has arrived of `links`. A file that several lead to counts once.
fn bytes(cache: &Cache, links: &[&Link]) -> u64 {
    let size = |link: &&Link| {
        if link.is_partial {
            return cache.blob(link).and_then(|part| Some((file_id(&part).ok()?, part::held(&part).bytes())));
        }
        Some((file_id(&link.path).ok()?, link.path.metadata().ok()?.len()))
    };
    links.iter().filter_map(size).collect::<BTreeMap<_, _>>().values().sum()
}
