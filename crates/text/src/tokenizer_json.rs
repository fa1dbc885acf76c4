//! Reads `tokenizer.json`, in which the `tokenizers` library saves its pipeline.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::AddedToken;

use crate::Error;
use crate::pre_tokenizer::{DIGIT, GPT2, LINE_BREAKS, LLAMA3, O200K, PreTokenizer};
use crate::sentencepiece::{LeadingSpace, MergePriority, SPACE};
use crate::vocabulary::{Scheme, Token, Vocabulary, set_token, split_merge};

#[derive(Deserialize)]
pub(crate) struct TokenizerJson {
    #[serde(default)]
    added_tokens: Vec<NumberedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    model: Bpe,
}

#[derive(Deserialize)]
struct NumberedToken {
    id: u32,
    #[serde(flatten)]
    token: AddedToken,
}

#[derive(Deserialize)]
struct Bpe {
    #[serde(rename = "type")]
    kind: Option<String>,
    vocab: Ids,
    #[serde(default)]
    merges: Vec<Merge>,
    #[serde(default)]
    ignore_merges: bool,
    dropout: Option<f32>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Ids {
    BySpelling(HashMap<String, u32>),
    /// Unigram's list of scores, which is read only so that the refusal can name it.
    Other(serde::de::IgnoredAny),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

impl TokenizerJson {
    pub fn vocabulary(self) -> Result<Vocabulary, Error> {
        let Self { added_tokens, normalizer, pre_tokenizer, post_processor, model: bpe } = self;
        let normal = match (bpe.kind.as_deref().unwrap_or("BPE"), bpe.vocab) {
            ("BPE", Ids::BySpelling(ids)) => ids,
            ("BPE", Ids::Other(_)) => return Err(Error::damaged("its vocabulary does not map tokens to ids")),
            (kind, _) => return Err(Error::unsupported(format!("a {kind} tokenizer"))),
        };
        if [bpe.continuing_subword_prefix, bpe.end_of_word_suffix].iter().flatten().any(|affix| !affix.is_empty()) {
            return Err(Error::unsupported("BPE that marks the ends of words"));
        }
        if bpe.dropout.is_some_and(|share| share > 0.0) {
            return Err(Error::unsupported("BPE with dropout"));
        }
        let mut tokens = Vec::new();
        normal.into_iter().try_for_each(|(spelling, id)| set_token(&mut tokens, id, Token::Normal(spelling)))?;
        added_tokens.into_iter().try_for_each(|added| set_token(&mut tokens, added.id, Token::Added(added.token)))?;
        let merges = bpe.merges.into_iter().map(|merge| match merge {
            Merge::Joined(joined) => split_merge(&joined),
            Merge::Pair(left, right) => Ok((left, right)),
        });
        let merges = merges.collect::<Result<_, _>>()?;
        let scheme = if steps(&pre_tokenizer, "pretokenizers").iter().any(|step| step["type"] == "ByteLevel") {
            let normalizes_nfc = normalizes_nfc(&normalizer)?;
            let steps = steps(&pre_tokenizer, "pretokenizers");
            let cuts_lines = cuts_lines(steps[0]);
            let patterns = patterns(&steps[usize::from(cuts_lines)..])?;
            let ignore_merges = bpe.ignore_merges;
            Scheme::ByteLevel(PreTokenizer { normalizes_nfc, cuts_lines, patterns, ignore_merges }, merges)
        } else if bpe.ignore_merges {
            return Err(Error::unsupported("SentencePiece's BPE with ignore_merges"));
        } else {
            Scheme::SentencePiece(leading_space(&normalizer, &pre_tokenizer, &tokens)?, MergePriority::Merges(merges))
        };

        let mut vocabulary = Vocabulary::new(tokens, scheme);
        let leading = leading_token(&post_processor)?;
        vocabulary.special_tokens.bos = leading.and_then(|spelling| vocabulary.id(spelling));
        vocabulary.special_tokens.unknown = bpe.unk_token.and_then(|spelling| vocabulary.id(&spelling));
        vocabulary.adds_bos = vocabulary.special_tokens.bos.is_some();
        Ok(vocabulary)
    }
}

/// A stage of the pipeline is null, one step, or a `Sequence` with its steps under `key`.
fn steps<'a>(stage: &'a Value, key: &str) -> Vec<&'a Value> {
    match stage[key].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, key)).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

/// The token that the post-processor puts before every text. Those after it would end a prompt that is to go on.
fn leading_token(post_processor: &Value) -> Result<Option<&str>, Error> {
    let mut leading = Vec::new();
    for step in steps(post_processor, "processors") {
        match step["type"].as_str() {
            // This one only moves offsets.
            Some("ByteLevel") => {}
            Some("TemplateProcessing") => {
                let parts = step["single"].as_array().into_iter().flatten();
                leading.extend(parts.map_while(|part| part["SpecialToken"]["id"].as_str()));
            }
            Some("RobertaProcessing" | "BertProcessing") => leading.extend(step["cls"][0].as_str()),
            _ => return Err(Error::unsupported(format!("the post-processor {}", step["type"]))),
        }
    }
    match leading.len() {
        0 | 1 => Ok(leading.pop()),
        _ => Err(Error::unsupported(format!("a post-processor that starts a text with {leading:?}"))),
    }
}

fn normalizes_nfc(normalizer: &Value) -> Result<bool, Error> {
    let steps = steps(normalizer, "normalizers");
    match steps.iter().find(|step| step["type"] != "NFC") {
        Some(step) => Err(Error::unsupported(format!("the normalizer {}", step["type"]))),
        None => Ok(!steps.is_empty()),
    }
}

fn cuts_lines(step: &Value) -> bool {
    step["pattern"]["Regex"] == LINE_BREAKS && step["behavior"] == "MergedWithNext" && step["invert"] != true
}

fn patterns(steps: &[&Value]) -> Result<Vec<String>, Error> {
    let refuse = |step: &Value| Error::unsupported(format!("the pre-tokenizer {step}"));
    let (last, earlier) = steps.split_last().ok_or_else(|| refuse(&Value::Null))?;
    if last["type"] != "ByteLevel" || last["add_prefix_space"] == true {
        return Err(refuse(last));
    }
    let pattern = |step: &&Value| {
        let keeps = (step["behavior"].as_str(), step["invert"].as_bool());
        match (step["type"].as_str(), step["pattern"]["Regex"].as_str(), keeps) {
            (Some("Digits"), ..) if step["individual_digits"] == true => Ok(DIGIT.to_owned()),
            // Removing what these two patterns do not match removes nothing, for they match every character.
            (Some("Split"), Some(regex), (Some("Isolated"), _))
            | (Some("Split"), Some(regex @ (LLAMA3 | O200K)), (Some("Removed"), Some(true))) => Ok(regex.to_owned()),
            _ => Err(refuse(step)),
        }
    };
    let built_in = (last["use_regex"] != false).then(|| Ok(GPT2.to_owned()));
    earlier.iter().map(pattern).chain(built_in).collect()
}

/// Reads a pipeline that marks spaces as SentencePiece does, and does nothing else.
fn leading_space(normalizer: &Value, pre_tokenizer: &Value, tokens: &[Token]) -> Result<LeadingSpace, Error> {
    let is_mark = |value: &Value| value.as_str().is_some_and(|text| text.chars().eq([SPACE]));
    let mut marks_spaces = false;
    let mut leading = LeadingSpace::Never;
    for step in steps(normalizer, "normalizers") {
        match step["type"].as_str() {
            Some("Prepend") if is_mark(&step["prepend"]) => leading = LeadingSpace::Always,
            Some("Replace") if step["pattern"]["String"] == " " && is_mark(&step["content"]) => marks_spaces = true,
            _ => return Err(Error::unsupported(format!("the normalizer {}", step["type"]))),
        }
    }
    let spans_words = |token: &Token| token.spelling().is_some_and(|text| text.chars().skip(1).any(|c| c == SPACE));
    for step in steps(pre_tokenizer, "pretokenizers") {
        match step["type"].as_str() {
            // Gemma cuts at spaces when none is left.
            Some("Split") if marks_spaces && step["pattern"]["String"] == " " && step["invert"] != true => {}
            Some("Metaspace")
                if is_mark(&step["replacement"]) && (step["split"] == false || !tokens.iter().any(spans_words)) =>
            {
                marks_spaces = true;
                leading = match step["prepend_scheme"].as_str() {
                    _ if leading == LeadingSpace::Always || step["add_prefix_space"] == false => leading,
                    Some("never") => leading,
                    Some("first") => LeadingSpace::FirstIfAbsent,
                    _ => LeadingSpace::IfAbsent,
                };
            }
            _ => return Err(Error::unsupported(format!("the pre-tokenizer {step}"))),
        }
    }
    if marks_spaces { Ok(leading) } else { Err(Error::unsupported("BPE with no pre-tokenizer")) }
}
