//! The tools of a request and its `tool_choice`, in any API's form.

use std::collections::{HashMap, HashSet};

use outcore::{Conversation, Tool, parse_json};
use serde_json::{Map, Value, json};

use crate::error::{ApiError, ApiResult};
use crate::field::Field;

const MAX_TOOLS: usize = 1024;
const MAX_NAME: usize = 128;
const SCHEMA_KEYS: [&str; 3] = ["parameters", "input_schema", "inputSchema"];
/// The one parameter of the function that stands for a custom tool.
pub(super) const CUSTOM_INPUT: &str = "input";
/// OpenAI's name for the namespace of the tools that have none.
const DEFAULT_NAMESPACE: &str = "functions";
const HOSTED: &str = "it needs OpenAI's or Anthropic's own servers or models; define a function that does it";

/// What a tool of the type `custom` is.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum CustomToolKind {
    /// OpenAI's custom tool takes free text.
    #[default]
    FreeText,
    /// Anthropic's custom tool takes arguments.
    Function,
}

/// The tools that the model is offered, all as functions.
#[derive(Default)]
pub(super) struct Tools {
    custom: CustomToolKind,
    functions: Vec<Tool>,
    /// The index of the last function with each name.
    latest: HashMap<String, usize>,
    /// The names of the tools that a message has taken away.
    withdrawn: HashSet<String>,
    forms: CallForms,
    /// The refusal of the first tool that only a provider can run. Such tools are skipped beside others.
    hosted: Option<ApiError>,
}

/// How the client expects each tool's calls, by the name that the model knows.
#[derive(Default)]
pub(super) struct CallForms(HashMap<String, CallForm>);

#[derive(PartialEq)]
pub(super) struct CallForm {
    /// The namespace, which is empty for a tool that has none.
    pub namespace: String,
    pub name: String,
    pub is_custom: bool,
}

impl CallForms {
    pub fn get(&self, name: &str) -> Option<&CallForm> {
        self.0.get(name)
    }

    pub fn held_bytes(&self) -> usize {
        // The allocator adds about this much to each string.
        const OVERHEAD: usize = 32;
        let texts = self.0.iter().flat_map(|(key, form)| [key, &form.namespace, &form.name]);
        let table = self.0.capacity() * size_of::<(String, CallForm)>();
        table + texts.map(|text| text.capacity() + OVERHEAD).sum::<usize>()
    }

    pub fn is_custom(&self, name: &str) -> bool {
        self.get(name).is_some_and(|form| form.is_custom)
    }
}

/// The name that the model knows a tool by.
pub(super) fn qualified_name(namespace: &str, name: &str) -> String {
    if namespace.is_empty() || namespace == DEFAULT_NAMESPACE { name.into() } else { format!("{namespace}.{name}") }
}

/// A custom tool's input, from the `arguments` that the model gave its function. They may be cut short, or name the
/// parameter otherwise. If they hold no one string, they are the input themselves.
pub(super) fn custom_input(arguments: &str) -> String {
    const LONGEST_CUT_ESCAPE: usize = r"\uXXX".len();
    let parse = |text: &str, end: &str| parse_json(format!("{text}{end}").as_bytes()).ok();
    let close_string = |cut: usize| parse(arguments.get(..arguments.len().checked_sub(cut)?)?, "\"}");
    let parsed = parse(arguments, "").or_else(|| parse(arguments, "}"));
    let Some(Value::Object(fields)) = parsed.or_else(|| (0..=LONGEST_CUT_ESCAPE).find_map(close_string)) else {
        return arguments.into();
    };
    let only = fields.values().next().filter(|_| fields.len() == 1);
    match fields.get(CUSTOM_INPUT).or(only) {
        Some(Value::String(input)) => input.clone(),
        Some(other) if fields.contains_key(CUSTOM_INPUT) => other.to_string(),
        _ if fields.is_empty() => String::new(),
        _ => arguments.into(),
    }
}

impl Tools {
    /// Reads the tools in the request's `tools`.
    pub fn read(body: &Field, custom: CustomToolKind) -> ApiResult<Self> {
        let mut tools = Self { custom, ..Self::default() };
        tools.add_list(&body.get("tools"))?;
        Ok(tools)
    }

    pub fn is_empty(&self) -> bool {
        self.functions.is_empty()
    }

    pub fn add_list(&mut self, list: &Field) -> ApiResult<()> {
        list.list()?.try_for_each(|tool| self.add(&tool, "", ""))
    }

    /// Anthropic's `tool_addition`, which makes a tool `allowed`, or its `tool_removal`.
    pub fn change(&mut self, tool: &Field, allowed: bool) -> ApiResult<()> {
        match tool.get("type").text()? {
            "tool_definition" => self.add(&tool.get("definition"), "", "")?,
            "tool_reference" if allowed => _ = self.withdrawn.remove(tool.get("name").text()?),
            "tool_reference" => _ = self.withdrawn.insert(tool.get("name").text()?.into()),
            _ => tool.skip(),
        }
        Ok(())
    }

    /// Adds a tool whose description follows a `preface`.
    fn add(&mut self, tool: &Field, namespace: &str, preface: &str) -> ApiResult<()> {
        tool.object()?;
        let kind = tool.get("type");
        let is_custom = match kind.text_or_empty()? {
            "" | "function" => false,
            "custom" => self.custom == CustomToolKind::FreeText,
            "namespace" if namespace.is_empty() => return self.add_namespace(tool),
            _ if tool.value["function"].is_object() => return Err(kind.expected("function")),
            _ => return self.skip_hosted(tool),
        };
        // Only the provider's own interpreter could call a tool that allows no direct caller.
        let callers = tool.get("allowed_callers").list()?;
        if callers.len() > 0 && !callers.into_iter().any(|caller| caller.value == "direct") {
            return self.skip_hosted(tool);
        }
        let definition = tool.nested_or_self(if is_custom { "custom" } else { "function" });
        let form = CallForm { namespace: namespace.into(), name: plain_name(&definition)?.into(), is_custom };
        let name = qualified_name(namespace, &form.name);
        let mut function = if is_custom { custom_function(&definition)? } else { function(&definition)? };
        function["name"] = name.as_str().into();
        if !preface.is_empty() {
            let description = paragraphs(&[preface, description(&function)]);
            function.insert("description".into(), description.into());
        }
        let strict = definition.get("strict").flag(false)? || tool.get("strict").flag(false)?;
        let offered = Tool { function, strict, allowed: true };
        if self.forms.get(&name).is_some_and(|earlier| *earlier != form) {
            return Err(definition.get("name").invalid("a tool of another kind has this name too; rename one"));
        }
        self.withdrawn.remove(&name);
        if self.latest.get(&name).is_some_and(|&index| self.functions[index] == offered) {
            return Ok(());
        } else if self.functions.len() == MAX_TOOLS {
            return Err(ApiError::invalid("tools", format_args!("give at most {MAX_TOOLS}")));
        }
        self.latest.insert(name.clone(), self.functions.len());
        self.forms.0.insert(name, form);
        self.functions.push(offered);
        Ok(())
    }

    /// A namespace's description goes before that of its first tool.
    fn add_namespace(&mut self, group: &Field) -> ApiResult<()> {
        let namespace = plain_name(group)?;
        let mut preface = group.get("description").text_or_empty()?;
        group.get("tools").list()?.try_for_each(|tool| self.add(&tool, namespace, std::mem::take(&mut preface)))
    }

    fn skip_hosted(&mut self, tool: &Field) -> ApiResult<()> {
        let kind = tool.get("type").text_or_empty()?;
        let refusal = || tool.invalid(format_args!("no tool is left without this {kind:.60} tool, and {HOSTED}"));
        self.hosted.get_or_insert_with(refusal);
        tool.skip();
        Ok(())
    }

    /// Gives `conversation` the tools, as the request's `tool_choice` and `parallel_tool_calls` limit them.
    pub fn offer(mut self, body: &Field, conversation: &mut Conversation) -> ApiResult<CallForms> {
        self.functions.iter_mut().for_each(|tool| tool.allowed = !self.withdrawn.contains(tool.name()));
        let choice = body.get("tool_choice");
        let is_serial = choice.get("disable_parallel_tool_use").flag(false)?;
        conversation.one_call = !body.get("parallel_tool_calls").flag(true)? || is_serial;
        let kind = if choice.value.is_object() { choice.get("type") } else { choice.clone() };
        let mode = match kind.value.as_str() {
            _ if choice.is_absent() => "auto",
            Some(mode @ ("auto" | "none" | "required")) => mode,
            Some("any") => "required",
            Some("function" | "custom" | "tool") if choice.value.is_object() => {
                self.allow_only(std::slice::from_ref(&choice))?;
                conversation.one_call = true;
                "required"
            }
            Some("allowed_tools") if choice.value.is_object() => {
                self.allow_listed(&choice.nested_or_self("allowed_tools"))?
            }
            Some(hosted) if choice.value.is_object() => {
                return Err(kind.invalid(format_args!("a {hosted:.60} tool cannot be forced, since {HOSTED}")));
            }
            _ => return Err(kind.expected("none, auto, required, or an object that names a tool")),
        };
        match (mode, self.hosted.take()) {
            ("none", _) => self.allow_only(&[])?,
            (_, Some(refusal)) if self.functions.is_empty() => return Err(refusal),
            ("required", _) if !self.functions.iter().any(|tool| tool.allowed) => {
                return Err(choice.invalid("this requires a call, and there is no function to call; add tools"));
            }
            _ => conversation.must_call = mode == "required",
        }
        conversation.tools = self.functions;
        Ok(self.forms)
    }

    /// OpenAI's `allowed_tools`. Returns its mode.
    fn allow_listed<'a>(&mut self, allowed: &Field<'a>) -> ApiResult<&'a str> {
        let is_own = |it: &Field| ["function", "custom", "namespace"].iter().any(|kind| it.value["type"] == *kind);
        let (own, hosted): (Vec<_>, Vec<_>) = allowed.get("tools").objects()?.into_iter().partition(is_own);
        if let Some(only) = hosted.first().filter(|_| own.is_empty()) {
            return Err(only.invalid(format_args!("no other tool is allowed, and {HOSTED}")));
        }
        hosted.iter().for_each(Field::skip);
        self.allow_only(&own)?;
        allowed.get("mode").one_of(&["auto", "required"])
    }

    /// Leaves allowed only the tools, or the namespaces of tools, that these objects name.
    fn allow_only(&mut self, references: &[Field]) -> ApiResult<()> {
        let mut tools = HashSet::new();
        let mut namespaces = HashSet::new();
        for reference in references {
            let kind = reference.get("type").text()?;
            let named = reference.nested_or_self(kind);
            let name = named.get("name");
            let qualified = qualified_name(named.get("namespace").text_or_empty()?, name.text()?);
            if kind == "namespace" {
                namespaces.insert(qualified);
            } else if self.forms.get(&qualified).is_some() {
                tools.insert(qualified);
            } else if self.hosted.is_some() {
                return Err(
                    name.invalid(format_args!("no function has this name. If it is a built-in tool's, {HOSTED}"))
                );
            } else {
                return Err(name.expected("the name of one of the tools"));
            }
        }
        for tool in &mut self.functions {
            let in_namespace = self.forms.get(tool.name()).is_some_and(|form| namespaces.contains(&form.namespace));
            tool.allowed &= in_namespace || tools.contains(tool.name());
        }
        Ok(())
    }
}

fn plain_name<'a>(definition: &Field<'a>) -> ApiResult<&'a str> {
    let is_plain = |character: char| character.is_alphanumeric() || "_-.:/".contains(character);
    let name = definition.object().and_then(|_| definition.get("name").text())?;
    if name.is_empty() || name.len() > MAX_NAME || !name.chars().all(is_plain) {
        return Err(definition.get("name").expected(format_args!("up to {MAX_NAME} letters, digits and any of _-.:/")));
    }
    Ok(name)
}

fn description(function: &Map<String, Value>) -> &str {
    function.get("description").and_then(Value::as_str).unwrap_or_default()
}

fn paragraphs(texts: &[&str]) -> String {
    texts.iter().copied().filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// The `name`, `description` and `parameters` that a template gets. They keep the client's order.
fn function(definition: &Field) -> ApiResult<Map<String, Value>> {
    definition.get("description").text_or_empty()?;
    definition.agreed(&SCHEMA_KEYS)?.section()?;
    let given = definition.object()?.iter().filter(|(_, value)| !value.is_null());
    let kept = given.filter_map(|(key, value)| match &**key {
        "name" | "description" => Some((key.clone(), value.clone())),
        key => SCHEMA_KEYS.contains(&key).then(|| ("parameters".into(), value.clone())),
    });
    let mut function: Map<String, Value> = kept.collect();
    let examples = definition.get("input_examples");
    if examples.list()?.len() > 0 {
        let description = paragraphs(&[description(&function), &format!("Examples of arguments: {}", examples.value)]);
        function.insert("description".into(), description.into());
    }
    Ok(function)
}

/// Open models call only functions, so a custom tool becomes one that takes a string.
fn custom_function(definition: &Field) -> ApiResult<Map<String, Value>> {
    let format = definition.get("format").section()?;
    let mut usage = format!("Give the tool's whole input as the string parameter `{CUSTOM_INPUT}`.");
    if format.optional(|it| it.get("type").one_of(&["text", "grammar"]))? == Some("grammar") {
        let grammar = format.nested_or_self("grammar");
        let syntax = grammar.get("syntax").one_of(&["lark", "regex"])?;
        usage += &format!(" It must follow this {syntax} grammar:\n{}", grammar.get("definition").text()?);
    }
    let description = paragraphs(&[definition.get("description").text_or_empty()?, &usage]);
    let input = json!({"type": "string", "description": "The tool's input"});
    let parameters = json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]});
    Ok(Map::from_iter([
        ("name".into(), definition.get("name").value.clone()),
        ("description".into(), description.into()),
        ("parameters".into(), parameters),
    ]))
}

#[cfg(test)]
mod tests {
    use super::custom_input;

    #[test]
    fn a_custom_tool_gets_what_the_model_meant_however_it_wrote_it() {
        for (arguments, input) in [
            (r#"{"input": "a\n\"b\""}"#, "a\n\"b\""),
            (r#"{"why": "b", "input": "a"}"#, "a"),
            (r#"{"patch": "a"}"#, "a"),
            (r#"{"input": {"a": 1}}"#, r#"{"a":1}"#),
            (r#"{"a": 1}"#, r#"{"a": 1}"#),
            ("*** Begin Patch", "*** Begin Patch"),
            ("{}", ""),
        ] {
            assert_eq!(custom_input(arguments), input);
        }
    }

    #[test]
    fn arguments_that_are_cut_anywhere_in_the_input_give_its_start() {
        let head = r#"{"input": ""#;
        let arguments = r#"{"input": "a\n\u00e9é\\\"b"}"#;
        for end in (head.len()..=arguments.len()).filter(|&end| arguments.is_char_boundary(end)) {
            assert!("a\néé\\\"b".starts_with(&custom_input(&arguments[..end])), "{}", &arguments[..end]);
        }
        assert_eq!(custom_input(r#"{"input": "a\n\u00e"#), "a\n");
    }
}
