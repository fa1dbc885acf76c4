//! A byte-level BPE like Qwen's, trained on one text, with ChatML as its template.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

/// The tokens below this id are text. The three control tokens follow, and the embeddings have a few more rows.
pub const START_ID: usize = 497;
pub const END_ID: usize = START_ID + 2;
const CONTROLS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];

const TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
const SPLIT: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEXT: &str = "The harbour wakes before the town does. At dawn the first boats are already past the breakwater, \
    and by seven the market's tables hold crates of herring, crab and cod. Nobody hurries. The auctioneer, who has \
    been there for years, reads each lot once and never repeats a price. Visitors ask why the clock on the customs \
    house runs nine minutes fast. It was set so in a winter of storms, they are told, to bring the crews home before \
    the tide turned, and since then no council has dared to correct it. The café across the quay keeps the same time, \
    and so does the school, the ferry and the evening train to the city. Strangers learn quickly enough.";

/// The character that stands for each byte: itself if it is visible, or else the next one from U+0100 on.
fn alphabet() -> Vec<String> {
    let mut stand_ins = '\u{100}'..;
    let character = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff => char::from(byte),
        _ => stand_ins.next().unwrap(),
    };
    (0..=u8::MAX).map(character).map(String::from).collect()
}

/// Merges the most frequent pair within the words of the text, until the vocabulary is full.
fn train(alphabet: &[String]) -> Vec<[String; 2]> {
    let spell = |word: &str| format!(" {word}").bytes().map(|byte| alphabet[usize::from(byte)].clone()).collect();
    let words = TEXT.split(|character: char| !character.is_alphabetic()).filter(|word| !word.is_empty());
    let mut words: Vec<Vec<String>> = words.map(spell).collect();
    let mut merges = Vec::new();
    while alphabet.len() + merges.len() < START_ID {
        let mut counts = BTreeMap::<&[String], usize>::new();
        for pair in words.iter().flat_map(|word| word.windows(2)) {
            *counts.entry(pair).or_default() += 1;
        }
        let (best, _) = counts.into_iter().max_by_key(|&(_, count)| count).expect("the text has enough pairs");
        let best = [best[0].clone(), best[1].clone()];
        for word in &mut words {
            while let Some(at) = word.windows(2).position(|pair| pair == best) {
                word[at] = best.concat();
                word.remove(at + 1);
            }
        }
        merges.push(best);
    }
    merges
}

pub fn write(folder: &Path) {
    let alphabet = alphabet();
    let merges = train(&alphabet);
    let tokens = alphabet.into_iter().chain(merges.iter().map(|pair| pair.concat()));
    let vocabulary: Map<String, Value> = tokens.zip((0..).map(Value::from)).collect();
    let control = |(id, content): (usize, &str)| {
        json!({
            "id": id, "content": content, "special": true,
            "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
        })
    };
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    let split = json!({"type": "Split", "pattern": {"Regex": SPLIT}, "behavior": "Isolated", "invert": false});
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": (START_ID..).zip(CONTROLS).map(control).collect::<Vec<_>>(),
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    });
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.join("tokenizer_config.json"), json!({"eos_token": CONTROLS[2]}).to_string()).unwrap();
    fs::write(folder.join("generation_config.json"), json!({"eos_token_id": END_ID}).to_string()).unwrap();
    fs::write(folder.join("chat_template.jinja"), TEMPLATE).unwrap();
}
