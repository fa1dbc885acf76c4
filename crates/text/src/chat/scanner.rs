//! Finds marks in text that arrives in pieces.

/// Text that has arrived and has not been taken.
#[derive(Clone, Debug, Default)]
pub(super) struct Scanner {
    pub text: String,
    /// Whether no more will come.
    pub ended: bool,
}

impl Scanner {
    /// Takes the text before the first of `marks`, and that mark. If none has come, it takes what cannot be the start
    /// of one. Of two that start together, the first listed counts.
    pub fn until<'a>(&mut self, marks: &[&'a str]) -> (String, Option<&'a str>) {
        let starts = |(at, _): (usize, char)| {
            let rest = &self.text[at..];
            let mark = marks.iter().find(|&&mark| rest.starts_with(mark) || !self.ended && mark.starts_with(rest))?;
            Some((at, rest.starts_with(mark).then_some(*mark)))
        };
        let (at, mark) = self.text.char_indices().find_map(starts).unwrap_or((self.text.len(), None));
        let before = self.take(at);
        self.take(mark.map_or(0, str::len));
        (before, mark)
    }

    /// Takes all that comes before `mark`, and the mark, once that has come.
    pub fn through(&mut self, mark: &str) -> Option<String> {
        let before = self.take(self.text.find(mark)?);
        self.take(mark.len());
        Some(before)
    }

    /// Whether the text starts with `mark` after `skipped` bytes, which it then takes too. `None` while that is open.
    pub fn strip(&mut self, skipped: usize, mark: &str) -> Option<bool> {
        let rest = &self.text[skipped..];
        if !rest.starts_with(mark) {
            return (self.ended || !mark.starts_with(rest)).then_some(false);
        }
        self.take(skipped + mark.len());
        Some(true)
    }

    pub fn take(&mut self, bytes: usize) -> String {
        self.text.drain(..bytes).collect()
    }
}
