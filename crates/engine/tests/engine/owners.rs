//! Who finds whose prompts: the cache's owners, salts, and models that are forgotten.

use std::fs;
use std::ops::ControlFlow::Continue;
use std::path::{Path, PathBuf};

use outcore::{
    BlockType, Bytes, CacheOwner, Draft, Error, KvType, Options, Request, Restored, clear_cache, forget_model,
    list_cache,
};
use tempfile::TempDir;

use crate::fixtures::*;

fn salted(salt: Option<&str>) -> Request {
    Request { cache_salt: salt.map(String::from), ..greedy(&seeded(0, 100), 2) }
}

fn owned(folder: &Path, cache_owner: CacheOwner) -> Options {
    Options { cache_owner, ..on_disk(folder) }
}

fn cached(model: &Path, options: &Options) -> usize {
    answer(&mut load(&open(model), options), salted(None)).cached_tokens
}

fn trees(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder.join("context-1")).unwrap().map(|entry| entry.unwrap().path());
    entries.filter(|path| path.is_dir()).collect()
}

#[test]
fn only_equal_owners_share_the_disk() {
    for name in ["llama", "qwen35"] {
        let folder = TempDir::new().unwrap();
        let servers = [None, Some(""), Some("sesame"), Some("Sesame")].map(CacheOwner::server);
        for owner in servers.into_iter().chain([CacheOwner::default()]) {
            let [first, second] = [(); 2].map(|()| cached(&tiny(name), &owned(folder.path(), owner)));
            assert!(first == 0 && second >= 96, "{name}, {owner:?}: {first}, {second}");
        }
        assert_eq!(list_cache(folder.path()).unwrap().len(), 5);
        for tree in trees(folder.path()) {
            assert!(!fs::read_to_string(tree.join("about.json")).unwrap().contains("esame"));
        }
    }
}

#[test]
fn only_equal_salts_share_a_sequence_memory_or_the_disk() {
    for name in ["llama", "qwen35", "gemma3"] {
        let (model, folder) = (open(&tiny(name)), TempDir::new().unwrap());
        let expected = answer(&mut load(&model, &cpu()), salted(None)).logits_digest;
        let mut engine = load(&model, &on_disk(folder.path()));
        let id = engine.sequence().unwrap();
        for is_known in [false, true] {
            for salt in [Some("a"), Some("b"), None, Some("")] {
                let found = engine.generate(id, salted(salt), &mut |_| Continue(())).unwrap();
                assert_eq!((found.cached_tokens > 0, &found.logits_digest), (is_known, &expected), "{name} {salt:?}");
            }
        }
        let mut restarted = load(&model, &Options { parallel: 3, ..on_disk(folder.path()) });
        assert!(answer(&mut restarted, salted(Some("a"))).cached_tokens >= 96);
        let ids = [(); 3].map(|()| restarted.sequence().unwrap());
        ids.iter().zip(["c", "d", "d"]).for_each(|(&id, salt)| restarted.submit(id, salted(Some(salt))).unwrap());
        let together: Vec<usize> = run_all(&mut restarted, &ids).iter().map(|it| it.cached_tokens).collect();
        assert!(together[0] == 0 && together[1].min(together[2]) == 0 && together[1] + together[2] >= 96);
    }
}

#[test]
fn a_saved_state_keeps_its_salt_and_a_budget_its_prefix() {
    let (model, options) = (open(&tiny("llama")), Options { parallel: 2, ..cpu() });
    let mut engine = load(&model, &options);
    let id = engine.sequence().unwrap();
    engine.generate(id, salted(Some("a")), &mut |_| Continue(())).unwrap();
    let mut state = Vec::new();
    engine.save(id, &mut state).unwrap();

    let mut other = load(&model, &options);
    assert!(matches!(other.restore(&mut &state[..]), Ok(Restored::Sequence(_))) && other.take_notices().is_empty());
    assert_eq!([None, Some("a")].map(|salt| answer(&mut other, salted(salt)).cached_tokens), [0, 96]);

    let prefix = engine.prefix(None, &seeded(0, 40)).unwrap();
    let budgeted = engine.sequence_with(Some(prefix), Some(100)).unwrap();
    assert!(matches!(engine.submit(budgeted, salted(Some("a"))), Err(Error::Option { name: "cache_salt", .. })));
    engine.submit(budgeted, salted(None)).unwrap();
}

/// The first release wrote no tag, no record of weights and no paths, and named every tree as the local user's is.
fn as_first_release(folder: &Path) {
    fs::remove_file(folder.join("weights-1.json")).unwrap();
    fs::remove_file(folder.join("context-1/CACHEDIR.TAG")).unwrap();
    for about in trees(folder).iter().map(|tree| tree.join("about.json")) {
        let mut fields: serde_json::Value = serde_json::from_slice(&fs::read(&about).unwrap()).unwrap();
        fields.as_object_mut().unwrap().remove("paths").unwrap();
        fs::write(about, fields.to_string()).unwrap();
    }
}

#[test]
fn pages_with_no_owner_serve_no_server_and_are_counted_evicted_and_cleared() {
    let files = Conversions::of(&tiny("llama"));
    let model = files.by_us(BlockType::F16);
    let old_cache = || {
        let folder = TempDir::new().unwrap();
        cached(&model, &on_disk(folder.path()));
        as_first_release(folder.path());
        folder
    };
    let folder = old_cache();
    let bytes = list_cache(folder.path()).unwrap()[0].bytes;
    assert_eq!(cached(&model, &on_disk(folder.path())), 96);
    let tag = fs::read_to_string(folder.path().join("context-1/CACHEDIR.TAG")).unwrap();
    assert!(tag.starts_with("Signature: 8a477f597d28d172789f06886806bc55"));
    assert!(!folder.path().join("CACHEDIR.TAG").exists());

    let folder = old_cache();
    let quota = Bytes(bytes.0 * 3 / 2);
    assert_eq!(cached(&model, &Options { disk: Some(quota), ..owned(folder.path(), CacheOwner::server(None)) }), 0);
    let [new, old] = &list_cache(folder.path()).unwrap()[..] else { panic!("each owner has an entry") };
    assert!(new.bytes == bytes && new.bytes + old.bytes <= quota && new.variant.ends_with("servers with no key"));

    assert_eq!(clear_cache(old_cache().path()).unwrap(), bytes);
    assert_eq!(forget_model(old_cache().path(), &model).unwrap(), bytes);
}

#[test]
fn a_forgotten_model_leaves_no_page_under_any_owner_variant_or_name() {
    let (files, folder) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let (folder, path) = (folder.path(), |name: &str| files.path().join(name));
    let converted = Conversions::of(&tiny("qwen3"));
    for name in ["blob", "blob-2"] {
        fs::copy(converted.by_us(BlockType::F16), path(name)).unwrap();
    }
    std::os::unix::fs::symlink(path("blob"), path("model.gguf")).unwrap();
    std::os::unix::fs::symlink(path("blob"), path("other-name.gguf")).unwrap();
    cached(&tiny("gemma3"), &on_disk(folder));
    cached(&path("blob-2"), &Options { cache_type_k: KvType::Q8_0, ..on_disk(folder) });
    let others = list_cache(folder).unwrap();

    // The copy's tree is the model's too, once that has written to it.
    cached(&path("blob-2"), &on_disk(folder));
    answer(&mut load(&open(&path("model.gguf")), &on_disk(folder)), salted(Some("a")));
    cached(&path("model.gguf"), &owned(folder, CacheOwner::server(Some("sesame"))));
    cached(&path("other-name.gguf"), &Options { cache_type_v: KvType::Q8_0, ..on_disk(folder) });
    let draft_model = Some(tiny("qwen3moe"));
    let drafted = Options { draft: Draft::Auto, draft_model, ..owned(folder, CacheOwner::server(None)) };
    cached(&path("model.gguf"), &drafted);
    assert_eq!(list_cache(folder).unwrap().len(), others.len() + 5);

    assert!(forget_model(folder, &path("model.gguf")).unwrap() > Bytes::ZERO);
    assert_eq!(list_cache(folder).unwrap(), others);
    assert_eq!(trees(folder).len(), others.len());
    forget_model(folder, files.path()).unwrap();
    assert_eq!(list_cache(folder).unwrap(), others[1..]);
}
