//! Seeded damage to models, saved states and the cache: an error or an answer, and never a panic or a leak.
//! `PROPTEST_CASES` makes the search longer.

use std::fs::{self, File};
use std::ops::ControlFlow::Continue;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use outcore::{Bytes, ChatTemplate, Error, Message, Model, Options, Restored};
use outcore_ops::Random;
use serde_json::{Value, json};
use tempfile::TempDir;
use twox_hash::XxHash3_128;

use crate::fixtures::*;

/// A generator for each case, whose number shows if it fails.
fn cases(one_in: u32) -> impl Iterator<Item = Random> {
    let count = proptest::test_runner::Config::default().cases / one_in;
    (0..count.into()).inspect(|seed| println!("case {seed}")).map(Random)
}

fn pick<'a, T>(random: &mut Random, items: &'a [T]) -> &'a T {
    &items[random.below(items.len())]
}

fn near(random: &mut Random, own: u64) -> u64 {
    let [more, less] = [own.wrapping_add(1), own.wrapping_sub(1)];
    let others = [0, 1, 2, 3, 15, 16, 17, 32, 48, 64, 512, 4096, 1 << 20, 1 << 31, u32::MAX.into(), u64::MAX];
    match random.below(2) {
        0 => *pick(random, &[more, less, own / 2, own.wrapping_mul(2), own.wrapping_add(16), own.wrapping_sub(16)]),
        _ => *pick(random, &others),
    }
}

/// Changes one part. Fields are as likely as whole lists.
fn alter(value: &mut Value, random: &mut Random) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            let at = random.below(fields.len());
            alter(fields.values_mut().nth(at).unwrap(), random);
        }
        Value::Array(items) if !items.is_empty() => match (random.below(4), random.below(items.len())) {
            (0, at) => items.truncate(at),
            (1, at) => items.push(items[at].clone()),
            (_, at) => alter(&mut items[at], random),
        },
        Value::Bool(flag) => *flag ^= true,
        Value::Number(number) if number.is_u64() => *value = near(random, number.as_u64().unwrap()).into(),
        _ => {
            let budget = json!({"prefix": near(random, 20), "tokens": near(random, 60)});
            *value = pick(random, &[json!(null), json!(0), json!(-1.5), json!(1e30), json!(7), json!("End"), budget])
                .clone();
        }
    }
}

/// Returns whether the model has answered. If not, the error has a way out.
fn answers(path: &Path) -> bool {
    let run = || {
        let model = Model::open(path)?;
        let (tokenizer, hello) = (model.tokenizer()?, [Message::new("user", "the tide")]);
        let prompt = ChatTemplate::of_model(tokenizer).and_then(|template| template.encode(tokenizer, &hello));
        let options = Options { ram: Some(Bytes::mib(256)), context: Some(64), threads: Some(1), ..cpu() };
        let mut engine = planned(&model, &options)?.load(&mut |_, _| Continue(()))?;
        let id = engine.sequence()?;
        engine.generate(id, greedy(&prompt.unwrap_or(vec![1, 2, 3]), 2), &mut |_| Continue(()))
    };
    run().inspect_err(|error: &Error| assert!(error.to_string().contains("\n  "), "{error}")).is_ok()
}

const MODELS: [&str; 13] = [
    "llama",
    "granitemoe",
    "mistral",
    "gemma3",
    "gemma4moe",
    "gpt-oss",
    "qwen35moe",
    "glm4moe",
    "nemotron-h-moe",
    "deepseek3",
    "qwen4exp",
    "deepseek4",
    "glm5-next",
];

#[test]
fn a_gguf_with_other_settings_or_shapes() {
    let (folder, mut outcomes) = (TempDir::new().unwrap(), [0; 2]);
    for name in MODELS {
        let (path, whole) = (folder.path().join("model.gguf"), fs::read(tiny(&format!("{name}.gguf"))).unwrap());
        fs::write(&path, &whole).unwrap();
        // A name comes after its length, and its type and value, or its shape, come after it.
        let end_of_name = |at: usize| {
            let name = whole[at + 8..].get(..usize::from_le_bytes(whole[at..][..8].try_into().unwrap()))?;
            let is_name = name.len() > 9 && name.contains(&b'.') && name.iter().all(u8::is_ascii_graphic);
            is_name.then_some((at + 8 + name.len(), name.ends_with(b".weight") || name.ends_with(b".bias")))
        };
        let (tensors, settings): (Vec<_>, Vec<_>) = (0..1 << 17).filter_map(end_of_name).partition(|it| it.1);
        let file = File::options().write(true).open(&path).unwrap();
        for mut random in cases(6) {
            let count = 1 + random.below(4) / 3;
            let change = |_| {
                let at = match random.below(4) {
                    0 => pick(&mut random, &tensors).0 + 4 * random.below(8),
                    1 => pick(&mut random, &settings).0 + 4 * random.below(12),
                    _ => pick(&mut random, &settings).0 + 4,
                };
                let own = u32::from_le_bytes(whole[at..][..4].try_into().unwrap());
                file.write_all_at(&(near(&mut random, own.into()) as u32).to_le_bytes(), at as u64).unwrap();
                at
            };
            let changed: Vec<usize> = (0..count).map(change).collect();
            outcomes[usize::from(answers(&path))] += 1;
            changed.into_iter().for_each(|at| file.write_all_at(&whole[at..][..4], at as u64).unwrap());
        }
    }
    assert!(outcomes.iter().all(|&count| count > 20), "{outcomes:?}");
}

#[test]
fn a_folder_with_other_settings() {
    let mut outcomes = [0; 2];
    for name in MODELS {
        let folder = TempDir::new().unwrap();
        for file in fs::read_dir(tiny(name)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        for mut random in cases(6) {
            let file = pick(&mut random, &["config.json", "config.json", "tokenizer.json", "tokenizer_config.json"]);
            let Ok(whole) = fs::read(tiny(name).join(file)) else { continue };
            let mut settings: Value = serde_json::from_slice(&whole).unwrap();
            (0..=random.below(2)).for_each(|_| alter(&mut settings, &mut random));
            fs::write(folder.path().join(file), settings.to_string()).unwrap();
            outcomes[usize::from(answers(folder.path()))] += 1;
            fs::write(folder.path().join(file), whole).unwrap();
        }
    }
    assert!(outcomes.iter().all(|&count| count > 20), "{outcomes:?}");
}

/// A saved state with another header, and checksums that fit.
fn forged(state: &[u8], random: &mut Random) -> Vec<u8> {
    let (header, pages) = state[16..].split_at(u32::from_le_bytes(state[12..16].try_into().unwrap()) as usize);
    let mut header: Value = serde_json::from_slice(header).unwrap();
    let pages = pages[16..].chunks(header["page_bytes"].as_u64().unwrap() as usize + 16);
    (0..=random.below(3)).for_each(|_| alter(&mut header, random));
    let (header, mut sum) = (header.to_string(), [0; 16]);
    let mut out = [&state[..12], &(header.len() as u32).to_le_bytes()].concat();
    for part in [header.as_bytes()].into_iter().chain(pages.map(|page| &page[..page.len() - 16])) {
        sum = XxHash3_128::oneshot(&[&sum, part].concat()).to_le_bytes();
        out.extend([part, &sum].concat());
    }
    out
}

#[test]
fn a_saved_state_with_another_header() {
    let mut outcomes = [0; 2];
    for name in ["llama", "gemma3", "qwen35"] {
        let mut engine = load(&open(&tiny(name)), &Options { context: Some(100), threads: Some(1), ..cpu() });
        let (prefix, mut states) = (engine.prefix(None, &seeded(0, 20)).unwrap(), vec![Vec::new(); 3]);
        engine.save_prefix(prefix, &mut states[0]).unwrap();
        for (budget, state) in [None, Some(30)].into_iter().zip(&mut states[1..]) {
            let id = engine.sequence_with(Some(prefix), budget).unwrap();
            engine.submit(id, outcore::Request { top_logprobs: 2, ..greedy(&seeded(0, 40), 4) }).unwrap();
            (0..2).for_each(|_| drop(engine.step().unwrap()));
            engine.save(id, state).unwrap();
            engine.release(id);
        }
        engine.release_prefix(prefix);
        for mut random in cases(1) {
            let state = forged(pick::<Vec<u8>>(&mut random, &states), &mut random);
            let restored = engine.restore(&mut &state[..]);
            outcomes[usize::from(restored.is_ok())] += 1;
            let id = match restored {
                Ok(Restored::Sequence(id)) => Some(id),
                Ok(Restored::Prefix(prefix)) => {
                    let id = engine.sequence_with(Some(prefix), None).ok();
                    engine.release_prefix(prefix);
                    id
                }
                Err(_) => None,
            };
            if let Some(id) = id {
                (0..4).for_each(|_| drop(engine.step().unwrap()));
                engine.save(id, &mut Vec::new()).unwrap();
                let prompt = [engine.tokens(id).unwrap(), &[5]].concat();
                engine.generate(id, greedy(&prompt, 1), &mut |_| Continue(())).ok();
                engine.release(id);
            }
            assert_eq!(engine.pages().free, engine.pages().total);
        }
    }
    assert!(outcomes.iter().all(|&count| count > 100), "{outcomes:?}");
}

fn everything_in(folder: &Path) -> Vec<PathBuf> {
    let own = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = own.flat_map(|path| everything_in(&path).into_iter().chain([path])).collect();
    paths.sort();
    paths
}

#[test]
fn a_cache_with_other_files() {
    for name in ["llama", "qwen35"] {
        let (model, request, mut served) = (open(&tiny(name)), greedy(&seeded(0, 70), 2), 0);
        let expected = answer(&mut load(&model, &cpu()), request.clone()).logits_digest;
        for mut random in cases(12) {
            let folder = TempDir::new().unwrap();
            let options = Options { cache_dir: Some(folder.path().into()), disk: Some(Bytes::mib(8)), ..cpu() };
            for _ in 0..4 {
                let mut engine = planned(&model, &options).unwrap().load(&mut |_, _| Continue(())).unwrap();
                let found = answer(&mut engine, request.clone());
                assert_eq!(found.logits_digest, expected);
                served += found.cached_tokens;
                outcore::list_cache(folder.path()).ok();

                let paths = everything_in(folder.path());
                let [victim, other] = [(); 2].map(|()| pick(&mut random, &paths));
                let [mut bytes, other] = [victim, other].map(|path| fs::read(path).unwrap_or(vec![0]));
                let at = random.below(bytes.len().max(1)) >> (8 * random.below(2));
                fs::remove_file(victim).or_else(|_| fs::remove_dir_all(victim)).unwrap();
                match random.below(7) {
                    0 => fs::create_dir(victim),
                    1 => std::os::unix::fs::symlink(victim, victim),
                    2 => fs::write(victim, other),
                    3 => fs::write(victim, &bytes[..at]),
                    4 => fs::write(victim, [u64::MAX, 0].map(u64::to_le_bytes).as_flattened()),
                    _ => {
                        bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << random.below(8));
                        fs::write(victim, bytes)
                    }
                }
                .unwrap();
            }
        }
        assert!(served > 500, "{served}");
    }
}
