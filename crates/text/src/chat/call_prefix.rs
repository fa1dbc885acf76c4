//! Reads what comes before a call's arguments, or a message's header. `None` asks for more text.

use serde_json::{Value, json};

use super::json::JsonReader;
use super::notation::{Arguments, IdForm, Notation};
use super::scanner::Lookahead;
use super::tool_set::ToolSet;

/// The keys under which a call's JSON object may have the arguments.
pub(super) const ARGUMENT_KEYS: [&str; 3] = ["arguments", "parameters", "args"];
/// What ends a name that is no tool's.
const NAME_ENDS: &str = "<>{}[]\"`";

/// What a possible call turns out to start with.
pub(super) enum CallPrefix {
    /// The call's name. The arguments come next.
    Name {
        name: String,
        in_object: bool,
    },
    /// A JSON object comes next, of which only the whole can tell whether it is a call.
    Object,
    NoCall,
}

/// Reads from a call's opener on. Unless a mark has `announced` it, a call must name one of the `tools`.
pub(super) fn call(ahead: &mut Lookahead, notation: &Notation, announced: bool, tools: &ToolSet) -> Option<CallPrefix> {
    while ahead.eat_any(notation.openers)?.is_some() {}
    ahead.eat(notation.call.open)?;
    // Models of every family fall back to JSON at times.
    let mut listed = *ahead;
    listed.eat("[")?;
    if listed.sees(&["{"])? {
        *ahead = listed;
        // Where calls have a closing mark, only that tells a bare one from an answer in JSON.
        let awaits_close = !announced && !notation.call.close.is_empty();
        return object(ahead, announced, awaits_close, tools);
    } else if notation.is_json_object() {
        return Some(CallPrefix::NoCall);
    }

    let function = notation.function;
    let opened = ahead.eat_any(&[function.open, function.unquoted().open])?;
    let is_marked = (function.open.is_empty() || opened.is_some()) && announced;
    if !announced && ahead.is_at_space() {
        return Some(CallPrefix::NoCall);
    }
    let mut name = match ahead.string()? {
        Some(name) => name,
        None => name(ahead, tools)?,
    };
    if let Some(id) = notation.id.filter(|id| id.form == IdForm::Counter)
        && let Some((own, number)) = name.rsplit_once(id.marks.open)
        && number.bytes().all(|byte| byte.is_ascii_digit())
    {
        name.truncate(own.len());
    }
    if name.is_empty() || !is_marked && !tools.knows(&name) {
        return Some(CallPrefix::NoCall);
    }
    if let Some(id) = notation.id
        && ahead.eat(id.marks.open)?
    {
        ahead.word(NAME_ENDS)?;
    }
    for mark in notation.name_end.split_whitespace() {
        ahead.eat_any(&[mark, mark.trim_start_matches('"')])?;
    }
    let closers = [function.close.trim(), notation.call.close.trim()];
    let has_arguments = match notation.arguments {
        Arguments::Elements(elements) => ahead.sees(&[elements.key.unquoted().open])? || ahead.sees(&closers)?,
        Arguments::Json | Arguments::Quoted(_) => ahead.sees(&["{"])?,
    };
    let is_call = has_arguments
        || announced
            && tools.knows(&name)
            && (ahead.is_at_end()? || ahead.sees(&closers)? || ahead.sees(notation.openers)?);
    Some(if is_call { CallPrefix::Name { name, in_object: false } } else { CallPrefix::NoCall })
}

/// Reads a tool's name, which may have any characters.
fn name(ahead: &mut Lookahead, tools: &ToolSet) -> Option<String> {
    let is_odd = |name: &&str| name.contains(|it: char| it.is_whitespace() || NAME_ENDS.contains(it));
    let mut odd: Vec<&str> = tools.names().filter(is_odd).collect();
    odd.sort_by_key(|name| std::cmp::Reverse(name.len()));
    match ahead.eat_any(&odd)? {
        Some(name) => Some(name.into()),
        None => ahead.word(NAME_ENDS).map(String::from),
    }
}

/// Reads a call that is a JSON object up to its arguments, if its name comes before them.
fn object(ahead: &mut Lookahead, announced: bool, awaits_close: bool, tools: &ToolSet) -> Option<CallPrefix> {
    let mut start = *ahead;
    let mut name = None;
    let mut has_known_key = false;
    loop {
        while ahead.sees(&["{"])? {
            start = *ahead;
            ahead.eat("{")?;
        }
        let Some(key) = ahead.string()? else { break };
        let is_arguments = ARGUMENT_KEYS.contains(&key.as_str());
        has_known_key |= announced || is_arguments || ["name", "type", "id", "function"].contains(&key.as_str());
        if !has_known_key || !ahead.eat(":")? {
            break;
        }
        let opens = ahead.sees(&["{"])?;
        if opens && key == "function" {
            continue;
        } else if let Some(name) = name.take_if(|_| opens && is_arguments && !awaits_close) {
            return Some(CallPrefix::Name { name, in_object: true });
        }
        let Some(value) = (if is_arguments { None } else { ahead.string()? }) else { break };
        if key == "name" && !announced && !tools.knows(&value) || key == "type" && !announced && value != "function" {
            return Some(CallPrefix::NoCall);
        } else if key == "name" && !value.is_empty() {
            name = Some(value);
        }
        ahead.eat(",")?;
    }
    *ahead = start;
    Some(if has_known_key { CallPrefix::Object } else { CallPrefix::NoCall })
}

/// A call that has been read whole.
#[derive(Clone, Debug)]
pub(super) struct Call {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// The call that a whole JSON object is, if it is one.
pub(super) fn whole_object(json: &str, announced: bool, tools: &ToolSet) -> Option<Call> {
    let object: Value = serde_json::from_str(json).ok()?;
    let function = object.get("function").filter(|it| it.is_object()).unwrap_or(&object);
    let name = function["name"].as_str().filter(|name| !name.is_empty())?;
    let arguments = ARGUMENT_KEYS.iter().find_map(|key| function.get(key));
    if !announced && (arguments.is_none() || !tools.knows(name)) {
        return None;
    }
    let under_main_key = |value: &Value| json!({tools.signature(name).main_key(): value}).to_string();
    let arguments = match arguments {
        // A model may put the arguments beside the name.
        None => {
            let signature = tools.signature(name);
            let mut rest = function.as_object()?.clone();
            rest.retain(|key, _| key != "name" && signature.lists(key));
            Value::Object(rest).to_string()
        }
        Some(Value::Null) => "{}".into(),
        Some(Value::String(text)) if text.trim().is_empty() => "{}".into(),
        Some(value @ Value::String(text)) => {
            JsonReader::mend(text).filter(|json| json.starts_with('{')).unwrap_or_else(|| under_main_key(value))
        }
        Some(Value::Object(inside)) => {
            let signature = tools.signature(name);
            let beside = function.as_object()?.iter();
            let beside = beside.filter(|(key, _)| signature.claims(key) && !inside.contains_key(*key));
            Value::Object(inside.iter().chain(beside).map(|(key, value)| (key.clone(), value.clone())).collect())
                .to_string()
        }
        Some(other) => under_main_key(other),
    };
    Some(Call { name: name.into(), arguments })
}

/// Reads an entry that follows the arguments in a call's JSON object, such as its id, and returns whether one does.
pub(super) fn trailing_entry(ahead: &mut Lookahead) -> Option<bool> {
    let has_key = ahead.eat(",")? && ahead.string()?.is_some() && ahead.eat(":")?;
    Some(has_key && (ahead.string()?.is_some() || !ahead.word(",{}[]<")?.is_empty()))
}

/// What a message's header says. A model may leave out any part of one, or add marks to it.
#[derive(Default)]
pub(super) struct Header {
    pub channel: Option<&'static str>,
    pub recipient: Option<String>,
    /// Whether a new message starts. If not, the marks were strays inside the last one.
    pub starts_message: bool,
}

pub(super) fn header(ahead: &mut Lookahead, notation: &Notation, tools: &ToolSet) -> Option<Header> {
    const CHANNELS: [&str; 3] = ["analysis", "commentary", "final"];
    /// A content type, or a channel that is misspelt, is a word or two. More is text that lacks its `<|message|>`.
    const MAX_OTHER_WORDS: usize = 2;
    let marks = [notation.header_marks, &["<|constrain|>"]].concat();
    let mut header = Header::default();
    let mut last_mark = "";
    let mut other_words = 0;
    // The probe runs ahead over words that belong to the header only if more of a header follows them.
    let mut probe = *ahead;
    loop {
        let names_channel = matches!(last_mark, "<|channel|>" | "<|constrain|>");
        if probe.eat("<|message|>")? || header.recipient.is_some() && probe.sees(&["{"])? {
            while probe.eat("<|message|>")? {}
            *ahead = probe;
            return Some(Header { starts_message: true, ..header });
        } else if let Some(mark) = probe.eat_any(&marks)? {
            if !matches!(mark, "<|channel|>" | "<|constrain|>") {
                if other_words > 0 {
                    return Some(header);
                }
                header = Header { starts_message: true, ..Header::default() };
            }
            last_mark = mark;
        } else if probe.eat("to=")? || names_channel && probe.sees(&["functions."])? {
            let prefix = if probe.eat("functions.")? { "functions." } else { "" };
            let recipient = format!("{prefix}{}", name(&mut probe, tools)?);
            if recipient == "self" {
                header.channel = Some("analysis");
            } else if !["assistant", "user", "all", ""].contains(&recipient.as_str()) {
                header.recipient = Some(recipient);
            }
        } else if let Some(channel) = if names_channel { probe.eat_any(&CHANNELS)? } else { None } {
            header.channel = Some(channel);
            header.starts_message = true;
            last_mark = "";
        } else if header.channel.is_none() && !names_channel && header.starts_message && probe.eat("assistant")? {
            last_mark = "";
        } else {
            let may_go_on = names_channel || header.channel.is_some() || header.recipient.is_some();
            let word = if may_go_on && other_words < MAX_OTHER_WORDS { probe.word("<{")? } else { "" };
            if word.is_empty() {
                return Some(header);
            } else if !(names_channel && CHANNELS.iter().any(|it| it.starts_with(word)) && probe.is_at_end()?) {
                other_words += 1;
                continue;
            }
        }
        other_words = 0;
        *ahead = probe;
    }
}
