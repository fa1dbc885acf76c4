//! What the name of a GGUF file tells: its shards, its block type, and whether it only goes beside a model.

/// How the names of block types start, before their first digit.
const TYPE_STARTS: [&str; 8] = ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"];
/// Words before a type that make another quant of it, as in `UD-Q4_K_M`.
pub const VARIANTS: [&str; 3] = ["UD", "I1", "IMAT"];
/// Words that mark a sidecar: a projector, a drafter, an adapter or other data that goes beside a model.
#[rustfmt::skip]
pub const SIDECARS: [&str; 18] = [
    "MMPROJ", "PROJECTOR", "MTP", "NEXTN", "DRAFT", "DRAFTER", "EAGLE", "EAGLE3", "DFLASH", "DFLASH2", "DSPARK",
    "ASSISTANT", "LORA", "ADAPTER", "IMATRIX", "VOCAB", "VOCODER", "NGRAM",
];

/// A GGUF file's path, less its ending and its number as a shard.
pub fn stem_of(file: &str) -> Option<&str> {
    split_shard(file).map(|(stem, _)| stem)
}

/// A GGUF file's stem, and the number of shards if it is one.
pub fn split_shard(file: &str) -> Option<(&str, Option<u16>)> {
    let name = file.strip_suffix(".gguf")?;
    let number = |digits: &str| digits.parse::<u16>().ok().filter(|&number| digits.len() == 5 && number > 0);
    let sharded = name.rsplit_once("-of-").and_then(|(start, count)| {
        let (stem, index) = start.rsplit_once('-')?;
        number(index).and(number(count)).map(|count| (stem, Some(count)))
    });
    sharded.or(Some((name, None)))
}

/// The files of a GGUF, in order.
pub fn files_of(stem: &str, shards: Option<u16>) -> Vec<String> {
    match shards {
        Some(count) => (1..=count).map(|shard| format!("{stem}-{shard:05}-of-{count:05}.gguf")).collect(),
        None => vec![format!("{stem}.gguf")],
    }
}

/// The last block type in `text`, such as `Q4_K_M`.
pub fn block_type(text: &str) -> Option<&str> {
    text[type_position(text)?..].split(['-', '.', '/']).next()
}

/// Where the last block type in `text` starts.
pub fn type_position(text: &str) -> Option<usize> {
    let is_type = |rest: &str| {
        let start = rest.split_once(|each: char| each.is_ascii_digit()).map_or("", |(start, _)| start);
        TYPE_STARTS.iter().any(|known| known.eq_ignore_ascii_case(start))
    };
    let mut positions = text.char_indices().map(|(at, _)| at);
    positions.rfind(|&at| !text[..at].ends_with(char::is_alphanumeric) && is_type(&text[at..]))
}

/// The runs of letters and digits in `text`, in upper case.
pub fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|each: char| !each.is_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_uppercase)
}
