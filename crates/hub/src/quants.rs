//! Which of a repository's GGUF models a name such as `Q4_K_M` means. Only the files' names are read.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use outcore_formats::file_names::{
    SIDECARS, VARIANTS, block_type, files_of, split_shard, stem_of, type_position, words,
};
use outcore_formats::is_named_as_drafter;

/// The files of one name.
#[derive(Debug)]
pub struct Gguf {
    /// The path, less its ending and its number as a shard.
    pub stem: String,
    /// Each way in which the repository has it: as one file, which comes first, or as shards in order.
    pub forms: Vec<Vec<String>>,
    /// The part of the stem that tells it from the model's other quants, such as `UD-Q4_K_M` or `q4_0-qat`.
    pub label: String,
    /// The word that marks it as no model.
    pub sidecar: Option<String>,
}

impl Gguf {
    /// Whether `quant` spells out its label. `Q4_K_M` does not, for `UD-Q4_K_M`.
    pub fn is_spelled_by(&self, quant: &str) -> bool {
        contains(quant, &self.label)
    }

    /// A mark inside a file's name may also be a whole model's, as in `Big-27B-MTP-Q4_K_M`.
    fn may_be_model(&self) -> bool {
        let mut own = words(self.stem.rsplit('/').next().unwrap_or_default()).skip(1);
        self.sidecar.as_ref().is_none_or(|mark| !mark.contains("MMPROJ") && own.any(|word| word == *mark))
    }

    pub fn has_file(&self, path: &str) -> bool {
        stem_of(path) == Some(&self.stem)
    }

    fn fits(&self, quant: &str) -> bool {
        self.has_in_name(quant) && self.sidecar.as_ref().is_none_or(|mark| words(quant).any(|word| word == *mark))
    }

    /// Whether `quant` is a part of its name, and of its block type if it has one.
    pub fn has_in_name(&self, quant: &str) -> bool {
        let is_same_type = |wanted: &str| block_type(&self.label).is_some_and(|own| own.eq_ignore_ascii_case(wanted));
        contains(&self.stem, quant) && block_type(quant).is_none_or(is_same_type)
    }
}

/// A repository's GGUF files.
pub struct Quants {
    /// The words of the repository's name, which are the model's own.
    own_words: Vec<String>,
    all: Vec<Gguf>,
}

impl Quants {
    pub fn new(repo: &str, files: &[String]) -> Self {
        let own_words: Vec<String> = words(repo).collect();
        let mut counts: BTreeMap<&str, BTreeSet<Option<u16>>> = BTreeMap::new();
        for (stem, count) in files.iter().filter_map(|file| split_shard(file)) {
            counts.entry(stem).or_default().insert(count);
        }
        let gguf = |(stem, counts): (&str, BTreeSet<Option<u16>>)| Gguf {
            stem: stem.into(),
            forms: counts.into_iter().map(|count| files_of(stem, count)).collect(),
            label: label(stem, &own_words).into(),
            sidecar: sidecar(stem, &own_words),
        };
        let all = counts.into_iter().map(gguf).collect();
        Self { own_words, all }
    }

    pub fn models(&self) -> impl Iterator<Item = &Gguf> {
        self.all.iter().filter(|gguf| gguf.sidecar.is_none())
    }

    /// The models, and the marked files that may be models. Those have their mark in their name.
    pub fn listed(&self) -> impl Iterator<Item = &Gguf> {
        self.all.iter().filter(|gguf| gguf.may_be_model())
    }

    /// The drafters whose names rule out that they are models.
    pub fn drafters(&self) -> impl Iterator<Item = &Gguf> {
        self.all.iter().filter(|gguf| is_named_as_drafter(&gguf.forms[0][0]))
    }

    pub fn with_file(&self, path: &str) -> Option<&Gguf> {
        self.all.iter().find(|gguf| gguf.has_file(path))
    }

    /// Whether the file at `path` adds words to the repository's name that `quant` lacks, as a second model's would.
    pub fn is_offshoot(&self, path: &str, quant: &str) -> bool {
        let Some(gguf) = self.with_file(path) else { return false };
        let named: Vec<String> = words(quant).chain(words(&gguf.label)).collect();
        let (shared, added): (Vec<_>, Vec<_>) =
            words(&gguf.stem).filter(|word| !named.contains(word)).partition(|word| self.own_words.contains(word));
        !shared.is_empty() && !added.is_empty()
    }

    /// What `quant` names, if anything. A variant such as `UD-Q4_K_M` answers to `Q4_K_M` only where there is no plain
    /// one, and a sidecar only to a name with its mark. A name that fits several alike is an error.
    pub fn pick(&self, quant: &str) -> Result<Option<&Gguf>> {
        self.narrow(quant).or_else(|fitting| {
            bail!("{quant} fits several files of the repository\n  put after the colon one of {}", self.names(fitting))
        })
    }

    fn narrow(&self, quant: &str) -> Result<Option<&Gguf>, Vec<&Gguf>> {
        let quant = stem_of(quant).unwrap_or(quant);
        if let Some(gguf) = self.all.iter().find(|gguf| gguf.stem == quant) {
            return Ok(Some(gguf));
        }
        let mut fitting: Vec<&Gguf> = self.all.iter().filter(|gguf| gguf.fits(quant)).collect();
        if fitting.iter().any(|gguf| gguf.is_spelled_by(quant)) {
            fitting.retain(|gguf| gguf.is_spelled_by(quant));
        }
        fitting.sort_by_key(|gguf| gguf.stem.len());
        let word_sets: Vec<BTreeSet<String>> = fitting.iter().map(|gguf| words(&gguf.stem).collect()).collect();
        match word_sets.iter().position(|one| word_sets.iter().all(|other| self.is_plainer(one, other))) {
            Some(plainest) => Ok(Some(fitting[plainest])),
            None if fitting.is_empty() => Ok(None),
            None => Err(fitting),
        }
    }

    /// Whether the `other` name only adds words to `one`, or adds more to the repository's name.
    fn is_plainer(&self, one: &BTreeSet<String>, other: &BTreeSet<String>) -> bool {
        let is_added = |word: &&String| !self.own_words.contains(word);
        let only_adds = !one.difference(other).any(|word| is_added(&word));
        one.is_subset(other) || (only_adds && other.difference(one).any(|word| is_added(&word)))
    }

    /// What to put after the colon to pick `gguf`: its label, or as much more as it takes.
    pub fn name_of<'a>(&self, gguf: &'a Gguf) -> &'a str {
        let stem = &gguf.stem;
        let endings = stem.rmatch_indices(['-', '.', '/']).map(|(at, _)| &stem[at + 1..]);
        let mut names = [gguf.label.as_str()].into_iter().chain(endings).filter(|name| gguf.is_spelled_by(name));
        names.find(|name| matches!(self.narrow(name), Ok(Some(picked)) if picked.stem == *stem)).unwrap_or(stem)
    }

    pub fn names<'a>(&self, ggufs: impl IntoIterator<Item = &'a Gguf>) -> String {
        ggufs.into_iter().map(|gguf| self.name_of(gguf).escape_debug().to_string()).collect::<Vec<_>>().join(", ")
    }
}

/// From the last block type on, with the variant before it. Without a type it is the last word.
fn label<'a>(stem: &'a str, own_words: &[String]) -> &'a str {
    let Some((part, at)) = stem.rsplit('/').find_map(|part| Some((part, type_position(part)?))) else {
        return stem.rsplit(['-', '.', '/']).find(|word| !word.is_empty()).unwrap_or(stem);
    };
    let before = part[..at].trim_end_matches(['-', '.', '_']);
    let variant_at = before.trim_end_matches(char::is_alphanumeric).len();
    let variant = before[variant_at..].to_uppercase();
    let is_variant = VARIANTS.contains(&variant.as_str()) && !own_words.contains(&variant);
    &part[if is_variant { variant_at } else { at }..]
}

fn sidecar(stem: &str, own_words: &[String]) -> Option<String> {
    let first = words(stem.rsplit('/').next()?).next()?;
    let is_mark = |word: &String| match word.as_str() {
        _ if word.contains("MMPROJ") => true,
        _ if !SIDECARS.contains(&word.as_str()) => false,
        _ if *word == first => own_words.first() != Some(word),
        // A quant may say that it was made with an importance matrix. The matrix itself has no block type.
        "IMATRIX" => block_type(stem).is_none(),
        // Qwen3.5-27B-MTP is a whole model, which has that block.
        _ => !own_words.contains(word),
    };
    words(stem).find(is_mark)
}

/// Whether `text` has `part` in any case, and not as a piece of a word: `Q6_K_L` has no `Q6_K`, and `BF16` no `F16`.
fn contains(text: &str, part: &str) -> bool {
    let text = text.to_uppercase();
    text.match_indices(&part.to_uppercase()).any(|(at, found)| {
        !text[..at].ends_with(char::is_alphanumeric)
            && !text[at + found.len()..].starts_with(|next: char| next.is_alphanumeric() || next == '_')
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::Quants;

    const STEM: &str =
        r"(a/|Q4_K/)?(mtp-|draft-)?(Qwen3.5|é)[-._](UD-|i1-|4B-)?(Q4_K|Q4_K_M|iq2_s|BF16|F16|x)(-qat|-Q4_K)?";

    fn quants(repo: &str, stems: &[impl AsRef<str>]) -> Quants {
        Quants::new(repo, &stems.iter().map(|stem| format!("{}.gguf", stem.as_ref())).collect::<Vec<_>>())
    }

    #[track_caller]
    fn picked(repo: &str, stems: &[&str], quant: &str) -> Option<String> {
        quants(repo, stems).pick(quant).unwrap().map(|gguf| gguf.stem.clone())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_listed_name_picks_its_file_and_spells_it_out(stems in vec(STEM, 1..8)) {
            let quants = quants("Qwen3.5-GGUF", &stems);
            for gguf in &quants.all {
                let name = quants.name_of(gguf);
                prop_assert_eq!(&quants.pick(name).unwrap().unwrap().stem, &gguf.stem);
                prop_assert!(gguf.is_spelled_by(name));
            }
        }
    }

    #[test]
    fn a_quant_is_listed_from_its_type_on() {
        let stems = ["Q5_0/m", "Qwen3.5-4B.IQ2_S", "a-UD-Q4_K_XL", "b-q4_0-qat", "d-small", "e-BF16-Q6_K", "x/c-MXFP4"];
        let quants = quants("m", &stems);
        assert_eq!(quants.names(quants.models()), "Q5_0, IQ2_S, UD-Q4_K_XL, q4_0-qat, small, Q6_K, MXFP4");
    }

    #[test]
    fn a_sidecar_is_never_the_model() {
        let sidecars = [
            "draft-Q8_0",
            "eagle3-Big-27B-Q8_0",
            "dflash-Big-27B-Q8_0",
            "dspark-Big-27B-Q8_0",
            "mtp-Big-27B-Q8_0",
            "MTP/Big-27B-Q8_0",
            "Big-27B-Q8_0-MTP",
            "Big-27B-assistant.Q8_0",
            "Big-27B.mmproj-Q8_0",
            "Big-LoRA-Q8_0",
            "imatrix_Q8_0",
        ];
        for sidecar in sidecars {
            assert_eq!(picked("Big-27B-GGUF", &[sidecar], "Q8_0"), None, "{sidecar}");
            assert_eq!(picked("Big-27B-GGUF", &[sidecar, "Big-27B-it-Q8_0"], "q8_0").unwrap(), "Big-27B-it-Q8_0");
        }
        assert_eq!(picked("Big-MTP-GGUF", &["mtp-Big-Q8_0"], "Q8_0"), None);
        assert_eq!(quants("Big", &["Big.imatrix", "imatrix"]).models().count(), 0);
        assert_eq!(picked("Big", &["draft-Q8_0", "Big-Q8_0"], "draft-q8_0").unwrap(), "draft-Q8_0");
    }

    #[test]
    fn a_model_may_have_a_sidecars_word_in_its_own_name() {
        let cases = [
            ("Big-27B-MTP-GGUF", "Big-27B-MTP-Q8_0"),
            ("Big-DRAFT-0.6B-GGUF", "Big-DRAFT-0.6B-Q8_0"),
            ("Draft-Writer", "draft-writer-Q8_0"),
            ("Big-GGUF", "Big-Q8_0-imatrix"),
            ("Big-GGUF", "Flora-Q8_0"),
        ];
        for (repo, stem) in cases {
            assert_eq!(picked(repo, &[stem], "Q8_0").as_deref(), Some(stem));
        }
    }

    #[test]
    fn the_plain_quant_wins_and_a_tie_is_refused() {
        let stems = ["m-BF16", "m-UD-Q4_K_M", "m-long-name-Q4_K_M", "m-Q6_K_L", "m-UD-Q2_K", "m-F32-Q5_0"];
        let pick = |quant| picked("m", &stems, quant);
        assert_eq!(pick("Q4_K_M").unwrap(), "m-long-name-Q4_K_M");
        assert_eq!(pick("ud-q4_k_m").unwrap(), "m-UD-Q4_K_M");
        assert_eq!(pick("Q2_K").unwrap(), "m-UD-Q2_K");
        assert_eq!(pick("m-BF16.gguf").unwrap(), "m-BF16");
        assert_eq!([pick("F16"), pick("Q6_K"), pick("F32")], [None, None, None]);
        assert_eq!(picked("Big-27B", &["x-Q8_0", "Big-27B-Q8_0"], "Q8_0").unwrap(), "Big-27B-Q8_0");

        let error = quants("m", &["m-4B-Q8_0", "m-27B-Q8_0"]).pick("Q8_0").unwrap_err().to_string();
        assert!(error.ends_with("one of 4B-Q8_0, 27B-Q8_0"), "{error}");
    }

    #[test]
    fn one_shard_stands_for_all_and_a_whole_file_comes_first() {
        let quants = quants("m", &["m-Q8_0-00002-of-00002", "m-Q8_0"]);
        let forms: Vec<String> =
            quants.pick("Q8_0").unwrap().unwrap().forms.iter().map(|form| form.join(" ")).collect();
        assert_eq!(forms, ["m-Q8_0.gguf", "m-Q8_0-00001-of-00002.gguf m-Q8_0-00002-of-00002.gguf"]);
    }
}
