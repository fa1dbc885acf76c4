//! What becomes of the fields that a route's reader has left unread. Each is harmless, or is refused by name, or is
//! unknown and gets a line in the log. So a field is never dropped in silence, even on a route that lacks a feature of
//! the others.
//!
//! The tables name a field by its path without indices. `*.id` is an `id` anywhere below the top.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde_json::Value;

use crate::ServerState;
use crate::error::ApiResult;
use crate::field::{Field, FieldUse};

/// The most fields or types that a note names, and the most characters of each.
const MAX_NAMED: usize = 8;
const MAX_NAME: usize = 60;

/// Fields that change no answer, whatever their values.
const HARMLESS: &[&str] = &[
    // A provider's accounts, routing and records.
    "access_programs background_options billing_policy client_metadata diagnostics fallback_credit_token fallbacks \
     id_slot inference_geo metadata priority request_id safety_identifier server_timeout_minutes service_tier \
     storage_routing store user",
    // Speed. The cache and speculation change no bit.
    "backend_sampling cache_control cache_prompt n_cache_reuse prediction prompt_cache_key prompt_cache_retention \
     prompt_cache_options.comparison_response_id prompt_cache_options.mode prompt_cache_options.ttl speed \
     speculative.n_max speculative.n_min speculative.ngram_min_hits speculative.ngram_size_m speculative.ngram_size_n \
     speculative.p_min speculative.type *.cache_control *.eager_input_streaming *.prompt_cache_breakpoint",
    // Reports beside the answer. Every route can give its usage at the end.
    "return_progress sse_ping_interval timings_per_token verbose stream_options.continuous_usage_stats \
     stream_options.include_obfuscation stream_options.include_usage",
    // Ways to trim a prompt. A prompt that fits is read whole, and one that does not is refused.
    "context_management n_discard n_keep truncation truncation_side",
    // Settings of features that are refused or skipped.
    "adaptive_decay dry_allowed_length dry_base dry_penalty_last_n dry_sequence_breakers dynatemp_exponent \
     early_stopping grammar_lazy grammar_triggers guided_decoding_backend guided_whitespace_pattern image \
     max_tool_calls media_io_kwargs min_repetition_pattern_size mirostat_eta mirostat_tau mm_processor_kwargs \
     preserved_tokens reasoning_budget_end_tag reasoning_budget_end_tags reasoning_budget_message \
     reasoning_budget_start_tag reasoning_control repetition_min_count xtc_threshold",
    // Text comes as it was generated, and reasoning comes whole.
    "include_reasoning skip_special_tokens spaces_between_special_tokens reasoning.context reasoning.generate_summary \
     reasoning.summary thinking.block_binding thinking.display",
    // With no tools, there are no calls to count.
    "parallel_tool_calls",
    // What a provider adds to the parts of its answer, which clients send back.
    "*.annotations *.async *.call_id *.caller *.citations *.encrypted_content *.id *.index *.logprobs *.parsed \
     *.parsed_arguments *.phase *.reasoning_details *.signature *.status *.summary *.toolset_name",
    // Every tool is offered from the start, and its result is text.
    "*.defer_loading *.output_schema",
    // The labels of a schema, which is enforced and not shown.
    "response_format.description response_format.json_schema.description response_format.json_schema.name \
     response_format.json_schema.strict response_format.name response_format.strict text.format.description \
     text.format.name text.format.strict",
];

/// Fields that would change an answer, with a JSON list of the values that ask for nothing. Some are not implemented,
/// and the others are read by some routes, or in some places, only.
const REFUSED: &[(&str, &str)] = &[
    (
        "allowed_token_ids audio chat_template compaction container conversation ebnf guided_choice guided_grammar \
         guided_json guided_regex kv_transfer_params moderation previous_response_id prompt_embeds prompt_logprobs \
         reasoning.experimental regex repetition_detection samplers structural_tag structured_outputs thread \
         truncate_prompt_tokens web_search_options output_config.task_budget *.experimental *.json_schema *.schema",
        "[]",
    ),
    (
        "add_special_tokens background continue_final_message echo enable_response_messages enable_thinking \
         include_stop_str_in_output post_sampling_probs prompt_cache_options.prewarm return_prompt_text \
         return_token_ids return_tokens return_tokens_as_token_ids use_beam_search",
        "[false]",
    ),
    ("add_generation_prompt parse_special parse_tool_calls", "[true]"),
    (
        "dry_multiplier dynatemp_range max_repetition_pattern_size min_new_tokens min_tokens mirostat n_indent n_probs \
         top_a top_logprobs xtc_probability",
        "[0]",
    ),
    ("best_of length_penalty n n_cmpl tfs_z typical_p", "[1]"),
    ("adaptive_target", "[-1]"),
    ("reasoning_budget_tokens t_max_predict_ms t_max_prompt_ms thinking_budget thinking_budget_tokens", "[-1, 0]"),
    ("thinking_token_budget top_n_sigma", "[-1, 0]"),
    ("min_keep", "[0, 1]"),
    ("logprobs", "[false, 0]"),
    ("grammar instructions suffix system", r#"[""]"#),
    (
        "bad_words documents functions include logits_processors logprob_token_ids lora mcp_servers \
         previous_input_messages response_fields stop_token_ids tools *.tool_calls *.tools",
        "[[]]",
    ),
    ("chat_template_kwargs reasoning vllm_xargs input.text *.function_call", "[{}]"),
    ("function_call tool_choice", r#"["auto", "none"]"#),
    ("modalities", r#"[["text"]]"#),
    ("output_config.effort reasoning_effort", r#"["none"]"#),
    ("reasoning.mode", r#"["standard"]"#),
    ("reasoning_format", r#"["auto", "deepseek"]"#),
    ("resumption thinking", r#"[{"type": "disabled"}, false]"#),
    ("text.verbosity verbosity", r#"["medium"]"#),
];

/// Objects whose fields are judged one by one.
const SECTIONS: &str = "prompt_cache_options stream_options";

#[derive(Clone)]
enum Rule {
    Harmless,
    RefusedUnless(Vec<Value>),
    Section,
}

static RULES: LazyLock<HashMap<&str, Rule>> = LazyLock::new(|| {
    let harmless = HARMLESS.iter().map(|&names| (names, Rule::Harmless));
    let refused = REFUSED.iter().map(|&(names, neutral)| {
        (names, Rule::RefusedUnless(serde_json::from_str(neutral).expect("the table holds JSON lists")))
    });
    let groups = harmless.chain(refused).chain([(SECTIONS, Rule::Section)]);
    groups.flat_map(|(names, rule)| names.split(' ').map(move |name| (name, rule.clone()))).collect()
});

/// Refuses each of these fields of `section`, unless it is absent or has the JSON that goes with its key.
pub(crate) fn refuse_unless(section: &Field, neutral: &[(&str, &str)]) -> ApiResult<()> {
    neutral.iter().try_for_each(|(key, json)| {
        refuse_unless_among(&section.get(key), &[serde_json::from_str(json).expect("it is JSON")])
    })
}

fn refuse_unless_among(field: &Field, neutral: &[Value]) -> ApiResult<()> {
    if field.is_absent() || neutral.iter().any(|value| field.equals(value)) {
        Ok(())
    } else {
        Err(field.invalid("this is not supported here; leave it out"))
    }
}

/// Judges all that is unread in a request's `body`, and logs what was unknown or skipped.
pub(super) fn check_and_log(body: &Field, state: &ServerState) -> ApiResult<()> {
    check(body)?.iter().for_each(|note| state.log(format!("note: {note}")));
    Ok(())
}

/// Judges all that is unread in `root`. Returns notes on what was unknown or skipped.
pub(super) fn check(root: &Field) -> ApiResult<Vec<String>> {
    let mut left_out = LeftOut::default();
    left_out.visit(root, &root.path)?;
    let kinds = [
        ("ignored fields that outcore does not know", left_out.unknown),
        ("skipped tools and parts of types that outcore lacks", left_out.skipped),
    ];
    let found = kinds.into_iter().filter(|(_, names)| !names.is_empty());
    Ok(found.map(|(what, names)| format!("{what}: {names:?}")).collect())
}

#[derive(Default)]
struct LeftOut {
    unknown: Vec<String>,
    skipped: Vec<String>,
}

impl LeftOut {
    /// `name` is the field's path without indices.
    fn visit(&mut self, field: &Field, name: &str) -> ApiResult<()> {
        match field.usage() {
            Some(FieldUse::Skipped) => note(&mut self.skipped, field.value["type"].as_str().unwrap_or(name)),
            Some(FieldUse::Opened) => self.visit_fields(field, name)?,
            Some(FieldUse::Fetched)
                if field.value.as_array().is_some_and(|items| items.iter().any(Value::is_object)) =>
            {
                field.list()?.try_for_each(|item| self.visit(&item, name))?
            }
            _ => {}
        }
        Ok(())
    }

    fn visit_fields(&mut self, object: &Field, parent: &str) -> ApiResult<()> {
        for key in object.optional(Field::object)?.into_iter().flat_map(|fields| fields.keys()) {
            let field = object.peek(key);
            let name = if parent.is_empty() { key.clone() } else { format!("{parent}.{key}") };
            if field.is_absent() || field.usage().is_some() {
                self.visit(&field, &name)?;
                continue;
            }
            let anywhere = || RULES.get(&*format!("*.{key}")).filter(|_| !parent.is_empty());
            match RULES.get(&*name).or_else(anywhere) {
                Some(Rule::Harmless) => {}
                Some(Rule::RefusedUnless(neutral)) => refuse_unless_among(&field, neutral)?,
                Some(Rule::Section) => self.visit_fields(&field, &name)?,
                None => note(&mut self.unknown, &name),
            }
        }
        Ok(())
    }
}

fn note(names: &mut Vec<String>, name: &str) {
    let name: String = name.chars().take(MAX_NAME).collect();
    if names.len() < MAX_NAMED && !names.contains(&name) {
        names.push(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_field_has_two_rules() {
        let groups = HARMLESS.iter().chain(REFUSED.iter().map(|(names, _)| names)).chain([&SECTIONS]);
        assert_eq!(groups.flat_map(|names| names.split(' ')).count(), RULES.len());
    }
}
