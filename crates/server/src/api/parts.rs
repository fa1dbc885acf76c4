//! The content of a message or of a tool's result: a string, or parts in any API's form.

use serde_json::Value;

use crate::error::{ApiError, ApiResult};
use crate::field::Field;

/// Text that is put together from parts, each on lines of its own.
#[derive(Default)]
pub(super) struct Content {
    pub text: String,
    pub parts: usize,
    /// The refusal of the first part that is not text. A line stands in for that part.
    pub unsupported: Option<ApiError>,
}

/// The text of a content in which no part is a reason to refuse.
pub(super) fn text(field: &Field) -> ApiResult<String> {
    let mut content = Content::default();
    content.add(field)?;
    Ok(content.text)
}

impl Content {
    pub fn add(&mut self, field: &Field) -> ApiResult<()> {
        match field.value {
            Value::Null => {}
            Value::String(text) => self.push(text),
            Value::Array(_) => field.list()?.try_for_each(|part| self.add_part(&part))?,
            _ => return Err(field.expected("a string or a list of parts")),
        }
        Ok(())
    }

    pub fn add_part(&mut self, part: &Field) -> ApiResult<()> {
        if part.value.is_string() {
            return self.add(part);
        }
        part.object()?;
        match part.get("type").text_or_empty()? {
            "" | "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                self.push(part.get("text").text()?)
            }
            "refusal" => self.push(part.get("refusal").text()?),
            "tool_reference" => self.push(part.get("tool_name").text()?),
            "search_result" => {
                self.add_labels(part, &["title", "source"])?;
                self.add(&part.get("content"))?;
            }
            "document" => self.add_document(part)?,
            // The summary that replaced a conversation's start.
            "compaction" if part.value["content"].is_string() => self.add(&part.get("content"))?,
            "browser_state" => self.push(&part.use_all().to_string()),
            kind => self.add_unsupported(part, kind, &part.get("type")),
        }
        Ok(())
    }

    /// Stands in for `part`, which is of this `kind`. A refusal would name the field `cause`.
    pub fn add_unsupported(&mut self, part: &Field, kind: &str, cause: &Field) {
        const NOUNS: [(&str, &str); 7] = [
            ("image", "An image"),
            ("screenshot", "An image"),
            ("audio", "A recording"),
            ("video", "A video"),
            ("document", "A document"),
            ("file", "A file"),
            ("compaction", "A summary of earlier turns"),
        ];
        let noun = NOUNS.iter().find(|(word, _)| kind.contains(word)).map_or("An attachment", |(_, noun)| noun);
        self.push(&format!("[{noun} was here, but could not be seen: only plain text can be read.]"));
        self.unsupported.get_or_insert_with(|| cause.expected("text, which is all that this model reads"));
        part.skip();
    }

    pub fn push(&mut self, text: &str) {
        if self.parts > 0 {
            self.text.push('\n');
        }
        self.text += text;
        self.parts += 1;
    }

    /// Anthropic's documents may be plain text, or parts.
    fn add_document(&mut self, part: &Field) -> ApiResult<()> {
        self.add_labels(part, &["title", "context"])?;
        let source = part.get("source").section()?;
        match source.get("type").text_or_empty()? {
            "text" => {
                source.get("media_type").text_or_empty()?;
                self.push(source.get("data").text()?);
            }
            "content" => self.add(&source.get("content"))?,
            _ => self.add_unsupported(part, "document", &part.get("type")),
        }
        Ok(())
    }

    fn add_labels(&mut self, part: &Field, keys: &[&str]) -> ApiResult<()> {
        for key in keys {
            if let Some(label) = part.get(key).optional(Field::text)? {
                self.push(label);
            }
        }
        Ok(())
    }
}
