//! Seeded changes to the settings of each family's model.

use outcore_formats::{ModelFile, Settings, Value};
use proptest::collection::vec;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tempfile::TempDir;

use crate::{MODELS, tiny, write_with};

#[test]
fn no_settings_break_the_graphs_assertions() {
    let counts = [0, 1, 2, 3, 16, 48, 64, 512, 1 << 31, u64::MAX].map(Value::U64);
    let others = [Value::I32(-1), f32::NAN.into(), f32::MAX.into(), 1e-40.into(), 1.0.into(), "yarn".into()];
    let (values, folder) = ([&counts[..], &others].concat(), TempDir::new().unwrap());
    for name in MODELS {
        let model = ModelFile::open(&tiny(name)).unwrap();
        let keys: Vec<String> = model.settings().iter().map(|(key, _)| key.into()).collect();
        let config = Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        let result = TestRunner::new(config).run(&vec((select(keys), select(values.clone())), 1..3), |picked| {
            let mut changes = Settings::new();
            picked.into_iter().for_each(|(key, value)| drop(changes.insert(key, value)));
            let file = ModelFile::open(&write_with(&model, &changes, &folder)).map_err(|error| error.to_string());
            match file.and_then(|file| outcore_models::build(&file).map_err(|error| error.to_string())) {
                Ok(graph) => assert!(
                    graph.ropes.iter().flat_map(|rope| &rope.frequencies).all(|frequency| frequency.is_finite())
                ),
                Err(error) => assert!(error.contains("\n  "), "{error}"),
            }
            Ok(())
        });
        result.unwrap();
    }
}
