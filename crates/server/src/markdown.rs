//! `/markdown`, which parses a model's text for the page.
//!
//! The answer is no HTML, but a list of steps that build elements: an object opens one, a string is text, and null
//! closes the innermost. Every tag is named in this file, and HTML in the text stays text, so nothing needs cleaning.
//!
//! A text that is still being written is answered in two parts. No later text can change the `settled` blocks, so the
//! page sends only what follows them the next time.

use std::sync::Arc;

use pulldown_cmark::{Alignment, CodeBlockKind, Event, LinkType, Options, Parser, Tag};
use serde_json::{Value, json};

use crate::ServerState;
use crate::error::ApiResult;
use crate::field::Field;
use crate::outgoing::JsonBody;
use crate::preprocessing::ScratchBudget;

const OPTIONS: Options = Options::ENABLE_TABLES.union(Options::ENABLE_STRIKETHROUGH).union(Options::ENABLE_TASKLISTS);
const LINK_SCHEMES: [&str; 3] = ["https://", "http://", "mailto:"];
/// Deeper elements are left out, and their text stays. A browser's tab crashes on a tree that is thousands deep.
const MAX_DEPTH: usize = 32;

/// A buffer that doubles holds its old and its new bytes for a moment.
const GROWTH: usize = 3;
/// A node of the parser's tree.
const NODE_BYTES: usize = GROWTH * 48;
/// A mark makes a node for itself and one for the text after it, and an entry in a stack or a list of links.
const MARK_BYTES: usize = 4 * NODE_BYTES;
/// A piece of the text is copied by the parser, as a value, and as JSON with up to six bytes for each.
const TEXT_COPIES: usize = 4 + GROWTH * 6;
/// The parser's first buffers, and the 100 kB of addresses that it copies for references in a short text.
const PARSER_BYTES: usize = 256 << 10;

pub(crate) fn render(body: &Field, _: &Arc<ServerState>, scratch: &ScratchBudget) -> ApiResult<JsonBody> {
    let text = body.get("text").text()?;
    let is_partial = body.get("partial").flag(false)?;
    scratch.take(parsing_bytes(text))?;
    let (settled, open) = text.split_at(if is_partial { settled_length(text) } else { text.len() });
    // The page counts as JavaScript does.
    let mut json = format!(r#"{{"settled_length":{}"#, settled.encode_utf16().count());
    for (name, part) in [("settled", settled), ("open", open)] {
        json += &format!(r#","{name}":["#);
        for (index, step) in steps(part).enumerate() {
            let step = step.to_string();
            scratch.take(GROWTH * (step.len() + 1))?;
            json.extend([if index == 0 { "" } else { "," }, &step]);
        }
        json.push(']');
    }
    json.push('}');
    json.shrink_to_fit();
    Ok(JsonBody::of_text(json))
}

/// An upper estimate of the heap that parsing `text` takes.
fn parsing_bytes(text: &str) -> usize {
    let marks = text.bytes().filter(|byte| byte.is_ascii_punctuation() || byte.is_ascii_control()).count();
    // A table's short rows are filled up to its width, so a few kilobytes can make a million cells.
    let mut cells = 0;
    let mut columns = 0;
    for line in text.split('\n') {
        let is_blank = line.trim_matches([' ', '\t', '\r']).is_empty();
        columns = if is_blank { 0 } else { columns.max(1 + line.matches('|').count()) };
        cells += columns * (1 + line.matches('\r').count());
    }
    (PARSER_BYTES + TEXT_COPIES * text.len() + MARK_BYTES * marks).saturating_add(NODE_BYTES.saturating_mul(cells))
}

/// The bytes before the line on which the last block starts. An unfinished line does not count, since its end decides
/// what it is: `2` after a list is a paragraph, and `2.` is the list's next item.
fn settled_length(text: &str) -> usize {
    let line_start = |at: usize| text[..at].rfind('\n').map_or(0, |newline| newline + 1);
    let mut depth = 0;
    let mut last_block = 0;
    for (event, range) in Parser::new_ext(&text[..line_start(text.len())], OPTIONS).into_offset_iter() {
        if depth == 0 {
            last_block = range.start;
        }
        match event {
            Event::Start(_) => depth += 1,
            Event::End(_) => depth -= 1,
            _ => {}
        }
    }
    line_start(last_block)
}

fn steps(text: &str) -> impl Iterator<Item = Value> {
    let mut builder = StepBuilder::default();
    Parser::new_ext(text, OPTIONS).flat_map(move |event| builder.steps(event))
}

#[derive(Default)]
struct StepBuilder {
    depth: usize,
    /// The columns of the table that is being read, and the place of its next cell.
    alignments: Vec<Alignment>,
    column: usize,
    in_head: bool,
}

impl StepBuilder {
    fn steps(&mut self, event: Event) -> Vec<Value> {
        let empty = |element| vec![element, Value::Null];
        let line_break = || empty(json!({"tag": "br"}));
        match event {
            Event::Start(tag) => {
                self.depth += 1;
                Vec::from_iter((self.depth <= MAX_DEPTH).then(|| self.element(tag)))
            }
            Event::End(_) => {
                self.depth -= 1;
                Vec::from_iter((self.depth < MAX_DEPTH).then_some(Value::Null))
            }
            Event::Code(code) => vec![json!({"tag": "code"}), json!(*code), Value::Null],
            // Models end a poem's lines with a plain newline, and those in a table's cell with this tag.
            Event::SoftBreak | Event::HardBreak => line_break(),
            Event::InlineHtml(html) if ["<br>", "<br/>", "<br />"].contains(&&*html) => line_break(),
            Event::Rule => empty(json!({"tag": "hr"})),
            Event::TaskListMarker(is_done) => vec![json!(if is_done { "☑ " } else { "☐ " })],
            Event::Text(text)
            | Event::Html(text)
            | Event::InlineHtml(text)
            | Event::InlineMath(text)
            | Event::DisplayMath(text)
            | Event::FootnoteReference(text) => vec![json!(*text)],
        }
    }

    fn element(&mut self, tag: Tag) -> Value {
        let plain = |tag: &str| json!({"tag": tag});
        match tag {
            Tag::Paragraph => plain("p"),
            Tag::Heading { level, .. } => plain(&level.to_string()),
            Tag::BlockQuote(_) => plain("blockquote"),
            Tag::CodeBlock(CodeBlockKind::Fenced(info)) => {
                json!({"tag": "pre", "language": info.split_whitespace().next()})
            }
            Tag::CodeBlock(CodeBlockKind::Indented) => plain("pre"),
            Tag::HtmlBlock => json!({"tag": "pre", "language": "html"}),
            Tag::List(Some(start)) => json!({"tag": "ol", "start": start}),
            Tag::List(None) => plain("ul"),
            Tag::Item => plain("li"),
            Tag::Table(alignments) => {
                self.alignments = alignments;
                plain("table")
            }
            Tag::TableHead | Tag::TableRow => {
                self.in_head = tag == Tag::TableHead;
                self.column = 0;
                plain("tr")
            }
            Tag::TableCell => self.cell(),
            Tag::Emphasis => plain("em"),
            Tag::Strong => plain("strong"),
            Tag::Strikethrough => plain("del"),
            Tag::Link { link_type: LinkType::Email, dest_url, .. } => link(&format!("mailto:{dest_url}"), false),
            Tag::Link { dest_url, .. } => link(&dest_url, false),
            Tag::Image { dest_url, .. } => link(&dest_url, true),
            _ => plain("span"),
        }
    }

    fn cell(&mut self) -> Value {
        let mut cell = json!({"tag": if self.in_head { "th" } else { "td" }});
        match self.alignments.get(self.column) {
            Some(Alignment::Center) => cell["align"] = "center".into(),
            Some(Alignment::Right) => cell["align"] = "right".into(),
            _ => {}
        }
        self.column += 1;
        cell
    }
}

/// An image is a link too, since loading it would tell its host whatever the model has put in its address.
fn link(address: &str, is_image: bool) -> Value {
    let has_scheme = |scheme: &&str| address.get(..scheme.len()).is_some_and(|it| it.eq_ignore_ascii_case(scheme));
    let tag = if LINK_SCHEMES.iter().any(has_scheme) { "a" } else { "span" };
    json!({"tag": tag, "address": address, "image": is_image})
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// All but the definitions of references, which reach across blocks. The page parses a finished text whole.
    #[rustfmt::skip]
    const PIECES: &[&str] = &[
        "\n", "\n", "\n", "\n\n", "\r\n", " ", "  ", "    ", "a", "é😀", "# ", "#", "- ", "* ", "1. ", "2", ". ", "> ",
        "```", "~~~", "`", "*", "**", "---", "===", "| a | b |\n", "|-|:-:|", "|", "<div>", "<!--", "-->", "[x] ",
        "[a](http://b)", "\\",
    ];

    fn all_steps(text: &str) -> Vec<Value> {
        steps(text).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000,
            rng_seed: RngSeed::Fixed(27),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_text_that_comes_in_pieces_gives_the_steps_of_the_whole(
            pieces in prop::collection::vec(select(PIECES), 0..40),
        ) {
            let mut found = Vec::new();
            let mut open = String::new();
            for piece in &pieces {
                open += piece;
                let settled: String = open.drain(..settled_length(&open)).collect();
                found.extend(steps(&settled));
            }
            found.extend(steps(&open));
            prop_assert_eq!(found, all_steps(&pieces.concat()));
        }
    }

    #[test]
    fn all_blocks_but_the_last_are_settled() {
        for (settled, open) in [("# a\n\nb\n\n", "```\nc\n\nd\n"), ("", "1. a\n\n2"), ("a\n\n", "    b\n")] {
            assert_eq!(settled_length(&format!("{settled}{open}")), settled.len());
        }
    }

    #[test]
    fn only_addresses_of_the_web_and_of_mail_become_links() {
        let tag = |text: &str| all_steps(text)[1]["tag"].clone();
        for text in ["[a](HTTPS://b)", "![a](http://b/c.png)", "<a@b.org>", "[a]\n\n[a]: mailto:b"] {
            assert_eq!(tag(text), "a", "{text}");
        }
        for text in ["[a](javascript:b)", "[a](&#106;avascript:b)", "<data:b>", "[a](//b)", "![a](/stats)", "[a]()"] {
            assert_eq!(tag(text), "span", "{text}");
        }
    }

    #[test]
    fn deep_nesting_is_flattened_and_keeps_its_text() {
        let found = all_steps(&format!("{}a", ">".repeat(10_000)));
        let quotes = vec![json!({"tag": "blockquote"}); MAX_DEPTH];
        assert_eq!(found, [quotes, vec![json!("a")], vec![Value::Null; MAX_DEPTH]].concat());
    }

    #[test]
    fn the_estimate_counts_the_cells_that_fill_short_rows() {
        let text = format!("{}\n{}\n{}", "|a".repeat(200), "|-".repeat(200), "b\n".repeat(200));
        let cells = steps(&text).filter(|step| step["tag"] == "td").count();
        assert_eq!(cells, 200 * 200);
        assert!(parsing_bytes(&text) > cells * NODE_BYTES);
    }
}
