//! Fill in the middle (FIM): the prompt that asks a model for the text between a prefix and a suffix.
//!
//! The tokens and their order are llama.cpp's. The repository's part is left out where a model lacks its tokens.
//!
//! ```text
//! REPOSITORY myproject\n  (SEPARATOR name\n text)…  SEPARATOR filename\n  BOS PREFIX prefix SUFFIX suffix MIDDLE
//! ```

use outcore_formats::Settings;

use crate::vocabulary::Token;
use crate::{Error, Tokenizer};

/// Editors name neither their project nor the file that is being edited.
const PROJECT_LINE: &str = "myproject\n";
const EDITED_FILE_LINE: &str = "filename\n";
/// What comes before each file, for a model with no token for that.
const TEXT_SEPARATOR: &str = "\n\n--- snippet ---\n\n";

/// How a model marks the token for one role.
struct Role {
    /// The `NAME` in a GGUF's `tokenizer.ggml.NAME_token_id`, which counts before any spelling.
    keys: &'static [&'static str],
    spellings: &'static str,
}

const PREFIX: Role = Role {
    keys: &["fim_pre", "prefix"],
    spellings: "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
};
const SUFFIX: Role = Role {
    keys: &["fim_suf", "suffix"],
    spellings: "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
};
const MIDDLE: Role = Role {
    keys: &["fim_mid", "middle"],
    spellings: "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
};
const REPOSITORY: Role =
    Role { keys: &["fim_rep"], spellings: "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>" };
const SEPARATOR: Role = Role { keys: &["fim_sep"], spellings: "<|file_sep|>" };
const PADDING: Role = Role { keys: &["fim_pad"], spellings: "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]" };
/// Code Llama ends a middle with a token of its own.
const MIDDLE_END: Role = Role { keys: &[], spellings: "<EOT> ▁<EOT>" };

pub(crate) struct FimTokens {
    prefix: u32,
    suffix: u32,
    middle: u32,
    repository: Option<u32>,
    separator: Option<u32>,
    /// All of these, and those that only end a middle.
    all: Vec<u32>,
}

impl FimTokens {
    pub fn find(settings: &Settings, tokens: &[Token]) -> Option<Self> {
        let spelled = (0..).zip(tokens).filter_map(|(id, token)| Some((id, token.spelling()?)));
        let marks: Vec<(u32, &str)> = spelled.filter(|(_, spelling)| spelling.ends_with(['>', ']'])).collect();
        let by_key = |name: &&str| {
            let id = settings.count(&format!("tokenizer.ggml.{name}_token_id")).ok().flatten()?;
            (id < tokens.len()).then_some(id as u32)
        };
        let by_spelling = |wanted: &str| marks.iter().find(|(_, spelling)| *spelling == wanted).map(|&(id, _)| id);
        let find = |role: Role| role.keys.iter().find_map(by_key).or(role.spellings.split(' ').find_map(by_spelling));
        let found = [PREFIX, SUFFIX, MIDDLE, REPOSITORY, SEPARATOR, PADDING, MIDDLE_END].map(find);
        let [prefix, suffix, middle, repository, separator, ..] = found;
        let all = found.into_iter().flatten().collect();
        Some(Self { prefix: prefix?, suffix: suffix?, middle: middle?, repository, separator, all })
    }
}

/// All of a FIM prompt but its prefix. Control tokens that these texts spell stay text.
#[derive(Clone, Debug, Default)]
pub struct Infill {
    /// The end of the prefix, such as the cursor's line. It is tokenized apart, so typing changes no earlier token.
    pub typed: String,
    pub suffix: String,
    /// Parts of a repository's other files. With `None`, the prompt is that of a lone file.
    pub snippets: Option<Vec<Snippet>>,
}

#[derive(Clone, Debug)]
pub struct Snippet {
    pub file_name: String,
    pub text: String,
}

impl Tokenizer {
    /// The ids that end a middle, beside those that end any answer.
    pub fn infill_ends(&self) -> Result<&[u32], Error> {
        Ok(&self.fim_tokens.as_ref().ok_or(Error::NoInfill)?.all)
    }

    /// As [`Self::encode_within`], but the spellings of control tokens and of FIM tokens stay text.
    pub fn encode_source(&self, text: &str, memory: usize) -> Result<Vec<u32>, Error> {
        let is_mark = |id| self.is_control(id) || self.infill_ends().is_ok_and(|ends| ends.contains(&id));
        self.text_encoder.encode_without(text, &is_mark, memory)
    }

    /// The prompt for the text after `prefix`. It fails with [`Error::Memory`] before it would hold over `memory` bytes.
    pub fn infill_prompt(&self, prefix: &[u32], infill: &Infill, memory: usize) -> Result<Vec<u32>, Error> {
        let fim = self.fim_tokens.as_ref().ok_or(Error::NoInfill)?;
        let append = |ids: &mut Vec<u32>, mark: Option<u32>, text: &str| {
            // A list that grows is copied.
            let held = size_of_val(prefix) + 2 * size_of_val(&ids[..]);
            ids.extend(mark);
            ids.extend(self.encode_source(text, memory.checked_sub(held).ok_or(Error::Memory { needed: held })?)?);
            Ok::<_, Error>(())
        };
        let mut ids = Vec::new();
        if let Some(snippets) = &infill.snippets {
            if fim.repository.is_some() {
                append(&mut ids, fim.repository, PROJECT_LINE)?;
            }
            for Snippet { file_name, text } in snippets {
                match fim.separator {
                    Some(_) => append(&mut ids, fim.separator, &format!("{file_name}\n"))?,
                    None => append(&mut ids, None, TEXT_SEPARATOR)?,
                }
                append(&mut ids, None, text)?;
            }
            if fim.separator.is_some() {
                append(&mut ids, fim.separator, EDITED_FILE_LINE)?;
            }
        }
        ids.extend(self.with_bos(vec![fim.prefix]));
        ids.extend(prefix);
        append(&mut ids, None, &infill.typed)?;
        append(&mut ids, Some(fim.suffix), &infill.suffix)?;
        ids.push(fim.middle);
        Ok(ids)
    }
}
