//! How much a model should reason, from the fields that each API and each other server has for that.

use serde_json::{Map, Value};

use super::unread::refuse_unless;
use crate::error::ApiResult;
use crate::field::Field;

/// The thinking budgets from which the effort is medium, and high.
const BUDGETS: [i64; 2] = [4096, 16384];
const BUDGET_KEYS: [&str; 4] =
    ["thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_budget"];
const THINKING_TYPES: [&str; 4] = ["enabled", "adaptive", "between_tools", "disabled"];
const MAX_EFFORT: usize = 32;

/// What a request that gives an effort and nothing else, or nothing at all, comes to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ThinkingDefault {
    /// An effort turns reasoning on, and without one the template decides.
    AsTemplateSays,
    /// As at Anthropic, where an effort applies to answers without reasoning too.
    OnlyIfAsked,
}

/// The template's variables: `chat_template_kwargs`, over what the other fields set. A `later_effort` from within the
/// conversation replaces the request's.
pub(super) fn variables(
    body: &Field,
    later_effort: Option<&Field>,
    thinks: ThinkingDefault,
) -> ApiResult<Map<String, Value>> {
    let own_effort = effort_field(body)?;
    let own_effort = effort(&own_effort)?;
    let effort = later_effort.map_or(Ok(own_effort), effort)?;
    let budget = budget(body)?;
    let by_budget = budget.map(|budget| budget > 0);
    let by_effort =
        effort.as_deref().filter(|_| thinks == ThinkingDefault::AsTemplateSays).map(|effort| effort != "none");
    let enabled = match switch(body)? {
        None if by_budget == Some(false) || by_effort == Some(false) => Some(false),
        None if thinks == ThinkingDefault::OnlyIfAsked => by_budget.or(Some(false)),
        None => by_budget.or(by_effort),
        given => given,
    };
    let for_budget = |budget| ["low", "medium", "high"][BUDGETS.partition_point(|&least| least <= budget)].to_owned();
    let effort = effort.or(budget.map(for_budget));

    let mut variables = Map::new();
    variables.extend(enabled.map(|enabled| ("enable_thinking".into(), enabled.into())));
    variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    let given = body.get("chat_template_kwargs").section()?;
    refuse_unless(&given, &["messages", "tools", "bos_token", "eos_token"].map(|key| (key, "null")))?;
    refuse_unless(&given, &[("add_generation_prompt", "true")])?;
    variables.extend(given.use_all().as_object().cloned().unwrap_or_default());
    Ok(variables)
}

/// Whether the reply's reasoning goes to the client.
pub(super) fn is_shown(body: &Field) -> ApiResult<bool> {
    let excluded = body.get("reasoning").get("exclude").flag(false)?;
    Ok(body.get("include_reasoning").flag(true)? && !excluded)
}

fn effort_field<'a>(body: &Field<'a>) -> ApiResult<Field<'a>> {
    let reasoning = body.get("reasoning");
    let nested = if reasoning.value.is_string() { reasoning } else { reasoning.get("effort") };
    Field::agreeing([body.get("reasoning_effort"), nested, body.get("output_config").section()?.get("effort")])
}

/// Any word is an effort, since providers keep adding them. The template takes the nearest that it knows.
fn effort(field: &Field) -> ApiResult<Option<String>> {
    let word = field.text_or_empty()?.trim();
    if word.len() > MAX_EFFORT || !word.chars().all(|it| it.is_ascii_alphanumeric() || "-_ ".contains(it)) {
        return Err(field.expected("an effort, such as low, medium or high"));
    }
    Ok(match &*word.to_lowercase() {
        "" | "auto" | "default" => None,
        "off" | "disabled" => Some("none".into()),
        "ultra" | "persistent" => Some("max".into()),
        word => Some(word.into()),
    })
}

/// The thinking budget in tokens. -1 asks for no limit, and so sets no effort.
fn budget(body: &Field) -> ApiResult<Option<i64>> {
    let nested = [body.get("thinking").get("budget_tokens"), body.get("reasoning").get("max_tokens")];
    let field = Field::agreeing(nested.into_iter().chain(BUDGET_KEYS.map(|key| body.get(key))))?;
    Ok(field.integer(-1..=i64::MAX)?.filter(|&budget| budget >= 0))
}

/// Whether the request turns reasoning on or off in so many words.
fn switch(body: &Field) -> ApiResult<Option<bool>> {
    let flag = |field: Field| field.optional(|it| it.flag(false));
    let thinking = body.get("thinking");
    let reasoning = body.get("reasoning");
    let by_thinking = match thinking.value {
        Value::Object(_) => thinking.get("type").optional(|kind| Ok(kind.one_of(&THINKING_TYPES)? != "disabled"))?,
        _ => flag(thinking)?,
    };
    let by_reasoning = match reasoning.value {
        Value::Bool(enabled) => Some(*enabled),
        Value::String(_) => None,
        _ => flag(reasoning.section()?.get("enabled"))?,
    };
    let given = [by_thinking, by_reasoning, flag(body.get("enable_thinking"))?];
    if given.contains(&Some(true)) && given.contains(&Some(false)) {
        let cause = if by_thinking.is_some() { "thinking" } else { "reasoning" };
        return Err(body.get(cause).invalid("thinking, reasoning and enable_thinking must agree; give one of them"));
    }
    Ok(given.into_iter().flatten().next())
}
