//! Finds marks in text that arrives in pieces. A method that gives `None` cannot tell yet, and needs more text.

/// The most bytes that a [`Lookahead`] sees. It starts anew with each piece of text, so this bounds its work.
const LOOKAHEAD_BYTES: usize = 1024;

/// Text that has arrived and has not been taken.
#[derive(Clone, Debug, Default)]
pub(super) struct Scanner {
    text: String,
    taken: usize,
    /// Where text starts that has been taken and is kept for [`Self::unpin`].
    pinned: Option<usize>,
    end: Option<End>,
}

/// Why no more text will come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    /// The model has ended its reply.
    Finished,
    /// A limit has ended the reply.
    Cut,
}

impl Scanner {
    /// A scanner of a text that is all there.
    pub fn whole(text: &str) -> Self {
        Self { text: text.into(), end: Some(End::Finished), ..Self::default() }
    }

    pub fn push(&mut self, text: &str) {
        if self.pinned.is_none() && self.taken > self.text.len() / 2 {
            self.text.drain(..std::mem::take(&mut self.taken));
        }
        self.text += text;
    }

    pub fn set_end(&mut self, end: End) {
        self.end = Some(end);
    }

    pub fn end(&self) -> Option<End> {
        self.end
    }

    pub fn rest(&self) -> &str {
        &self.text[self.taken..]
    }

    /// Whether the model has ended its reply, and all of it has been taken.
    pub fn is_finished(&self) -> bool {
        self.end == Some(End::Finished) && self.rest().is_empty()
    }

    pub fn take(&mut self, bytes: usize) -> &str {
        self.taken += bytes;
        &self.text[self.taken - bytes..self.taken]
    }

    pub fn take_space(&mut self) -> &str {
        self.take(self.rest().len() - self.rest().trim_start().len())
    }

    /// Takes the text before the first of `marks`, and leaves that mark. If none has come, it takes what cannot be the
    /// start of one. Of two marks that start together, the first listed counts.
    pub fn before<'a>(&mut self, marks: &[&'a str]) -> (String, Option<&'a str>) {
        let rest = self.rest();
        let is_open = self.end.is_none();
        let decide = |(at, _)| Some((at, first_of(&rest[at..], marks, is_open))).filter(|(_, it)| *it != Some(None));
        let (at, mark) = rest.char_indices().find_map(decide).unwrap_or((rest.len(), None));
        (self.take(at).into(), mark.flatten())
    }

    /// As [`Self::before`], and takes the mark too.
    pub fn until<'a>(&mut self, marks: &[&'a str]) -> (String, Option<&'a str>) {
        let (text, mark) = self.before(marks);
        self.take(mark.map_or(0, str::len));
        (text, mark)
    }

    /// The first of `marks` that the text starts with, if any.
    pub fn peek<'a>(&self, marks: &[&'a str]) -> Option<Option<&'a str>> {
        first_of(self.rest(), marks, self.end != Some(End::Finished))
    }

    /// Whether the text starts with `mark`, which it then takes.
    pub fn strip(&mut self, mark: &str) -> Option<bool> {
        let found = self.peek(&[mark])?;
        self.take(found.map_or(0, str::len));
        Some(found.is_some())
    }

    /// Starts to keep what is taken.
    pub fn pin(&mut self) {
        self.pinned = Some(self.taken);
    }

    /// What has been taken since [`Self::pin`].
    pub fn unpin(&mut self) -> String {
        self.text[self.pinned.take().unwrap_or(self.taken)..self.taken].into()
    }

    pub fn lookahead(&self) -> Lookahead<'_> {
        let rest = self.rest();
        let is_full = rest.len() >= LOOKAHEAD_BYTES;
        let length = (0..=rest.len().min(LOOKAHEAD_BYTES)).rfind(|&at| rest.is_char_boundary(at)).unwrap_or(0);
        let is_last = !is_full && self.end == Some(End::Finished);
        Lookahead { text: &rest[..length], at: 0, is_open: !is_full && !is_last, is_last }
    }
}

/// The first of `marks` that `text` starts with. An empty mark is none. More may follow a text that `is_open`.
fn first_of<'a>(text: &str, marks: &[&'a str], is_open: bool) -> Option<Option<&'a str>> {
    for &mark in marks.iter().filter(|mark| !mark.is_empty()) {
        if text.starts_with(mark) {
            return Some(Some(mark));
        } else if is_open && mark.starts_with(text) {
            return None;
        }
    }
    Some(None)
}

/// Reads ahead in a [`Scanner`] and takes nothing from it. White space before a mark or a word is skipped.
#[derive(Clone, Copy)]
pub(super) struct Lookahead<'a> {
    text: &'a str,
    /// How many bytes have been read.
    pub at: usize,
    /// Whether more text may come.
    is_open: bool,
    /// Whether the model ended its reply with this text.
    is_last: bool,
}

impl<'a> Lookahead<'a> {
    fn rest(&self) -> &'a str {
        self.text[self.at..].trim_start()
    }

    fn advance(&mut self, bytes: usize) {
        self.at = self.text.len() - self.rest().len() + bytes;
    }

    pub fn sees(&self, marks: &[&str]) -> Option<bool> {
        Some(first_of(self.rest(), marks, self.is_open)?.is_some())
    }

    pub fn eat_any<'m>(&mut self, marks: &[&'m str]) -> Option<Option<&'m str>> {
        let found = first_of(self.rest(), marks, self.is_open)?;
        found.inspect(|mark| self.advance(mark.len()));
        Some(found)
    }

    pub fn eat(&mut self, mark: &str) -> Option<bool> {
        Some(self.eat_any(&[mark.trim()])?.is_some())
    }

    pub fn is_at_space(&self) -> bool {
        self.text[self.at..].starts_with(char::is_whitespace)
    }

    /// Whether the reply ends here.
    pub fn is_at_end(&self) -> Option<bool> {
        (!self.is_open || !self.rest().is_empty()).then(|| self.is_last && self.rest().is_empty())
    }

    /// The characters up to white space or one of `ends`.
    pub fn word(&mut self, ends: &str) -> Option<&'a str> {
        let rest = self.rest();
        let length = rest.find(|it: char| it.is_whitespace() || ends.contains(it));
        let word = &rest[..length.or((!self.is_open).then_some(rest.len()))?];
        self.advance(word.len());
        Some(word)
    }

    /// A string in JSON's quotation marks or in Python's, if one comes next.
    pub fn string(&mut self) -> Option<Option<String>> {
        let Some(quote) = first_of(self.rest(), &["\"", "'"], self.is_open)? else { return Some(None) };
        let inside = &self.rest()[1..];
        let mut is_escaped = false;
        let closes = |character: char| {
            let closes = !is_escaped && quote.starts_with(character);
            is_escaped = !is_escaped && character == '\\';
            closes
        };
        let Some(length) = inside.find(closes) else { return (!self.is_open).then_some(None) };
        self.advance(length + 2);
        Some(serde_json::from_str(&format!("\"{}\"", &inside[..length])).ok())
    }
}
