//! Damaged SentencePiece models.

use outcore_formats::{Array, Value};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::fixtures::*;

#[test]
fn a_sentencepiece_model_is_refused_by_its_fault() {
    for (name, cause) in [("unigram", "Unigram"), ("nfkc", "\"nmt_nfkc\""), ("squeezing", "remove_extra_whitespaces")] {
        assert_refused(load(Fixture::family(name).folder()), cause);
    }
    let fixture = Fixture::family("internlm2");
    let scores = Value::Array(Array::F32(vec![0.0; 3]));
    assert_refused(load(&fixture.gguf(|all| drop(all.insert("tokenizer.ggml.scores", scores)))), "scores for 3");
    for contents in ["", "version https://git-lfs.github.com/spec/v1\n", "IQ== 0\nIg== 1\n"] {
        fixture.write("tokenizer.model", contents);
        assert_refused(load(fixture.folder()), "SentencePiece model");
    }
}

#[test]
fn a_damaged_sentencepiece_model_is_refused_or_works() {
    let fixture = Fixture::family("llama2-model");
    let whole = std::fs::read(fixture.folder().join("tokenizer.model")).unwrap();
    let config = ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
    let check = |(at, byte): (usize, u8)| {
        fixture.write("tokenizer.model", &whole[..at]);
        assert_refused(load(fixture.folder()), "tokenizer.model");
        fixture.write("tokenizer.model", [&whole[..at], &[byte], &whole[at + 1..]].concat());
        match load(fixture.folder()) {
            Ok(tokenizer) => prop_assert!(!tokenizer.decode(&tokenizer.encode("the  tide 🥞").unwrap()).is_empty()),
            refused => assert_refused(refused, ""),
        }
        Ok(())
    };
    TestRunner::new(config).run(&(0..whole.len(), any::<u8>()), check).unwrap();
}
