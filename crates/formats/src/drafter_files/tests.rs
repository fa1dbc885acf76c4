use std::fs;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::{drafters_alone, drafters_among, drafters_beside};

/// Models whose names are near each other's.
const MODELS: [&str; 8] =
    ["GLM-4.5", "GLM-4.5-Air", "GLM-4.5V", "Qwen3-1.7B", "Qwen3-17B", "Qwen3.5-4B", "Qwen3.5-4B-Base", "é-8B"];
const TYPE: &str = r"([-.](UD-|i1-)?(Q4_K_M|q8_0|IQ2_XS|BF16|MXFP4_MOE))?";

fn ggufs(stems: &[&str]) -> Vec<String> {
    stems.iter().map(|stem| format!("{stem}.gguf")).collect()
}

/// The drafters of the first of `files`, which is the only large one.
fn drafters(files: &[String]) -> Vec<String> {
    let model = crate::file_names::stem_of(&files[0]).unwrap();
    let size = |file: &str| Some(if crate::file_names::stem_of(file) == Some(model) { 1000 } else { 10 });
    drafters_among(&files[0], files, &size).concat()
}

/// A model's or a drafter's file, with the model that it was made for.
fn file(start: &'static str) -> impl Strategy<Value = (&'static str, String)> {
    (select(&MODELS[..]), start, TYPE, any::<bool>()).prop_map(|(model, start, kind, is_lower)| {
        let file = format!("{start}{model}{kind}.gguf");
        (model, if is_lower { file.to_lowercase() } else { file })
    })
}

fn model_file() -> impl Strategy<Value = (&'static str, String)> {
    file("(Q4_0/)?")
}

fn drafter_file() -> impl Strategy<Value = (&'static str, String)> {
    file("(MTP/)?(mtp|DFlash|eagle3)-")
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn among_other_models_a_model_has_all_its_own_drafters_and_no_others(
        (model, file) in model_file(),
        others in vec(drafter_file(), 0..12),
    ) {
        let mut files = vec![file, "Other-Q4_0.gguf".into(), "mtp-Q8_0.gguf".into()];
        files.extend(others.iter().map(|(_, file)| file.clone()));
        let mut own: Vec<String> = others.into_iter().filter(|(of, _)| *of == model).map(|(_, file)| file).collect();
        own.sort();
        own.dedup();
        let mut found = drafters(&files);
        files[1..].reverse();
        prop_assert_eq!(&drafters(&files), &found);
        found.sort();
        prop_assert_eq!(found, own);
    }

    /// The cache has only these two of a repository's files.
    #[test]
    fn a_drafter_is_found_again_with_only_its_model_beside_it(
        models in vec(model_file(), 1..3),
        others in vec(drafter_file(), 1..8),
    ) {
        let files: Vec<String> = models.into_iter().chain(others).map(|(_, file)| file).collect();
        for drafter in drafters(&files) {
            prop_assert_eq!(drafters(&[files[0].clone(), drafter.clone()]), [drafter]);
        }
    }

    #[test]
    fn any_names_and_sizes_give_marked_files_other_than_the_model(
        files in vec(r"(mtp|Q0|F99999999999999999999|q4|ß|İ|٣|[-_./ ]){0,6}\.gguf", 1..6),
        size in prop_oneof![Just(0), Just(u64::MAX)],
    ) {
        for file in drafters_among(&files[0], &files, &|_| Some(size)).concat() {
            prop_assert!(file != files[0] && file.contains("mtp") && files.contains(&file));
        }
    }
}

/// The names are those of repositories by ggml-org, bartowski, unsloth and others. The drafter to take is second.
#[test]
fn published_models_have_their_drafters() {
    let repositories: [&[&str]; 11] = [
        &["gpt-oss-120b-MXFP4", "eagle3-gpt-oss-120b-Q8_0", "eagle3-gpt-oss-120b-BF16"],
        &["gemma-4-E2B-it-Q8_0", "mtp-gemma-4-E2B-it-Q8_0", "mtp-gemma-4-E2B-it-Q4_0", "mtp-gemma-4-E2B-it-BF16"],
        &["gemma-4-31B-it-BF16", "mtp-gemma-4-31B-it-Q8_0", "mtp-gemma-4-31B-it-BF16", "dflash-gemma-4-31B-it-Q8_0"],
        &["gemma-4-E2B-it-Q4_K_M", "mtp-gemma-4-E2B-it", "MTP/mtp-gemma-4-E2B-it-Q8_0", "mmproj-F16"],
        &["gemma-4-26B-A4B-it-qat-UD-Q4_K_XL", "MTP/gemma-4-26B-A4B-it-Q8_0-MTP", "gemma-4-E2B-it-Q8_0"],
        &["google_gemma-4-31B-it-Q4_K_M", "gemma-4-31B-it-assistant.Q4_K_M", "gemma-4-E2B-it-Q8_0"],
        &["UD-IQ1_M/Qwen3.8-27B-UD-IQ1_M", "MTP/mtp-Qwen3.8-27B-Q4_0", "imatrix_unsloth"],
        &["Q8_0/Step-3.7-flash-Q8_0-00001-of-00005", "Step3.7-flash-mtp-Q8_0", "Step3.7-flash-mtp-BF16"],
        &["Muse-Glimmer-30B-Q8_0", "dflash-kquant", "Muse-Glimmer-30B-UD-Q4_K_XL", "mmproj-kquant"],
        &["Q4_K_M/meta-models.Muse-Glimmer-30B.f16.gguf.Q4_K_M", "dflash-meta-models.Muse-Glimmer-30B.Q8_0"],
        &["Qwen3.8-27B-GSQ-RCO-IQ3_S", "Qwen3.8-27B-DFlash2-IQ4_XS"],
    ];
    for stems in repositories {
        let files = ggufs(stems);
        assert_eq!(drafters(&files).first(), Some(&files[1]));
    }
}

#[test]
fn what_cannot_draft_or_lies_elsewhere_is_left_out() {
    let others = ["dspark-Big-Q8_0", "mmproj-Big-MTP-F16", "mtp-Small-Q8_0", "old/mtp-Big-Q8_0", "Q8_0/mtp-Big-Q8_0"];
    for other in others {
        assert!(drafters(&ggufs(&["Big-Q4_0", other])).is_empty(), "{other}");
    }
    assert!(drafters(&ggufs(&["old/Big-Q4_0", "mtp-Big-Q8_0"])).is_empty());
    assert!(drafters(&ggufs(&["mtp-Big-BF16", "mtp-Big-Q8_0"])).is_empty());
}

#[test]
fn a_whole_model_with_a_mark_is_no_drafter_at_any_block_type() {
    let sizes =
        [("Big-BF16", 540), ("Big-IQ1_M", 70), ("Big-IQ2_S-mtp", 96), ("Big-MTP-BF16", 550), ("Big-mtp-Q8_0", 30)];
    let files = ggufs(&sizes.map(|(stem, _)| stem));
    let size = |file: &str| files.iter().position(|known| known == file).map(|index| sizes[index].1);
    for model in &files[..2] {
        assert_eq!(drafters_among(model, &files, &size), [["Big-mtp-Q8_0.gguf"]]);
    }
}

#[test]
fn drafters_stand_alone_only_without_a_model_and_under_one_name() {
    let best = |stems: &[&str]| drafters_alone(&ggufs(stems)).concat().into_iter().next();
    assert_eq!(best(&["Big-DFlash-BF16", "Big-DFlash-Q8_0", "imatrix"]).unwrap(), "Big-DFlash-Q8_0.gguf");
    assert_eq!(best(&["mtp-Big-Q8_0", "Big-Q4_0"]), None);
    assert_eq!(best(&["mtp-Big-Q8_0", "mtp-Small-Q8_0"]), None);
}

#[test]
fn a_folder_gives_the_drafters_that_are_whole() {
    let folder = tempfile::tempdir().unwrap();
    let whole = ["Q4_0/MTP/mtp-Big-Q4_0", "mtp/mtp-big-Q8_0-00001-of-00002", "dflash-Big"];
    let others =
        ["Q4_0/Big-Q4_0", "mtp/mtp-big-Q8_0-00002-of-00002", "mtp-Big-Q5_0-00001-of-00002", "Q8_0/Small", "mtp"];
    for file in ggufs(&whole).iter().chain(&ggufs(&others)) {
        let path = folder.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "").unwrap();
    }
    fs::create_dir(folder.path().join("eagle3-Big.gguf")).unwrap();
    let expected: Vec<_> = ggufs(&whole).iter().map(|file| folder.path().join(file)).collect();
    assert_eq!(drafters_beside(&folder.path().join("Q4_0/Big-Q4_0.gguf")), expected);
    assert!(drafters_beside(&folder.path().join("Q4_0")).is_empty());
}
