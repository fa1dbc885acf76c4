//! A model's name on Hugging Face.

use std::fmt;

/// `owner/repo` or `owner/repo:QUANT`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Name<'a> {
    /// The user or organization.
    pub owner: &'a str,
    /// The repository's name, without its owner.
    pub repo: &'a str,
    /// The type of a GGUF file, or any more of its path.
    pub quant: Option<&'a str>,
}

impl<'a> Name<'a> {
    /// Gives `None` for what can only have been meant as a path.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (id, quant) = text.split_once(':').map_or((text, None), |(id, quant)| (id, Some(quant)));
        let (owner, repo) = id.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric())
                && word.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
        };
        let is_file = [".gguf", ".safetensors"].iter().any(|ending| repo.to_lowercase().ends_with(ending));
        let is_quant = |quant: &str| quant.contains(char::is_alphanumeric) && !quant.contains(char::is_control);
        let is_name = is_word(owner) && is_word(repo) && !is_file && quant.is_none_or(is_quant);
        is_name.then_some(Self { owner, repo, quant })
    }

    /// The repository, as `owner/repo`.
    pub fn id(&self) -> String {
        format!("{}/{}", self.owner, self.repo)
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id())?;
        self.quant.map_or(Ok(()), |quant| write!(f, ":{quant}"))
    }
}

#[cfg(test)]
mod tests {
    use super::Name;

    #[test]
    fn paths_are_not_names() {
        assert_eq!(Name::parse("a-b/C_1.5:Q4_K_M"), Some(Name { owner: "a-b", repo: "C_1.5", quant: Some("Q4_K_M") }));
        assert_eq!(Name::parse("a/b"), Some(Name { owner: "a", repo: "b", quant: None }));
        for path in ["a", "./a", "../a", "/a", "~/a", "a/", "a/b/c", "a/..", "a/b.gguf", "a/b.GGUF", "a/b c", "a/b:"] {
            assert_eq!(Name::parse(path), None, "{path}");
        }
    }
}
