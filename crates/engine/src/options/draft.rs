//! The choice of a drafter.

use std::fmt;
use std::str::FromStr;

use crate::error::Error;

/// What guesses tokens, so that one step can check several. None changes a bit of the output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Draft {
    /// `Ngram`, with the best draft model that there is: [`crate::Options::draft_model`], or else the model's multi-token
    /// block, or else a drafter's file beside the model.
    #[default]
    Auto,
    Off,
    /// What followed the last few tokens earlier in the sequence.
    Ngram,
    /// `self`: a 4-bit copy of a 16-bit model, which is made at load.
    Copy,
    /// The multi-token block in the model's file, or the drafter in [`crate::Options::draft_model`].
    Mtp,
}

impl Draft {
    /// Whether n-grams guess too. A draft model that was chosen by its kind guesses alone.
    pub(crate) fn takes_ngrams(self) -> bool {
        matches!(self, Self::Auto | Self::Ngram)
    }
}

impl FromStr for Draft {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = |draft: &Self| draft.to_string().eq_ignore_ascii_case(text.trim());
        let draft = [Self::Auto, Self::Off, Self::Ngram, Self::Copy, Self::Mtp].into_iter().find(named);
        draft.ok_or_else(|| Error::option("--draft", format!("`{text}`"), "auto, off, ngram, self or mtp"))
    }
}

impl fmt::Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Off => "off",
            Self::Ngram => "ngram",
            Self::Copy => "self",
            Self::Mtp => "mtp",
        })
    }
}
