//! The routes that tell of the server and its model.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::ServerState;
use crate::api::token_ids;
use crate::error::{ApiError, ApiResult, ErrorFormat, json_response};
use crate::field::Field;
use crate::metrics::{Progress, Snapshot, TierBytes, tiers};
use crate::outgoing::JsonBody;
use crate::preprocessing::ScratchBudget;

impl ServerState {
    /// A model's entry in `/v1/models`, with the fields of OpenAI, of Anthropic, of vLLM and of llama.cpp.
    fn model_entry(&self, name: &str) -> Value {
        let created = jiff::Timestamp::from_second(self.started as i64).unwrap_or_default().to_string();
        json!({
            "id": name, "object": "model", "created": self.started, "owned_by": "outcore",
            "type": "model", "display_name": name, "created_at": created, "lifecycle": "active",
            "max_input_tokens": self.context, "context_length": self.context, "max_model_len": self.context,
            "meta": {"n_ctx": self.context, "n_ctx_train": self.model.context()},
        })
    }
}

fn ok(body: Value) -> Response {
    json_response(StatusCode::OK, &body)
}

pub(crate) async fn health(State(state): State<Arc<ServerState>>) -> Response {
    // This route needs no key, so it does not give a cause, which may name the model's files.
    let ending =
        |_| ApiError::unavailable("the server is stopping, or has failed; see its log").response(ErrorFormat::OpenAi);
    state.check_health().map_or_else(ending, |()| ok(json!({"status": "ok"})))
}

pub(crate) async fn metrics(State(state): State<Arc<ServerState>>) -> Response {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, kind)], state.metrics.text(&state.snapshot())).into_response()
}

pub(crate) async fn models(State(state): State<Arc<ServerState>>) -> Response {
    let adapters = state.settings.named_adapters.iter().map(|(name, _)| name);
    let names: Vec<&String> = [&state.settings.name].into_iter().chain(adapters).collect();
    let data: Vec<Value> = names.iter().map(|name| state.model_entry(name)).collect();
    ok(json!({"object": "list", "data": data, "has_more": false, "first_id": names.first(), "last_id": names.last()}))
}

/// Answers for any name, since a request may name any model.
pub(crate) async fn model(State(state): State<Arc<ServerState>>, Path(name): Path<String>) -> Response {
    ok(state.model_entry(&name))
}

/// The server's settings, under llama.cpp's names, which clients read.
pub(crate) async fn props(State(state): State<Arc<ServerState>>) -> Response {
    let settings = &state.settings;
    let sampling = state.settings.sampling;
    // An f32 in JSON would show the digits of an f64.
    let short = |number: f32| number.to_string().parse::<f64>().ok();
    let params = json!({
        "temperature": short(sampling.temperature), "top_k": sampling.top_k, "top_p": short(sampling.top_p),
        "min_p": short(sampling.min_p), "repeat_penalty": short(sampling.repeat_penalty),
        "presence_penalty": short(sampling.presence_penalty), "frequency_penalty": short(sampling.frequency_penalty),
        "repeat_last_n": i64::try_from(sampling.repeat_last_n).unwrap_or(-1),
        "seed": settings.seed, "max_tokens": settings.max_tokens,
    });
    ok(json!({
        "model_alias": settings.name,
        "device": state.device,
        "total_slots": settings.parallel,
        "queue_size": settings.queue,
        "default_generation_settings": {"n_ctx": state.context, "params": params},
        "chat_template": settings.template.as_ref().map(|template| template.source()),
        "modalities": {"vision": false, "audio": false},
        "is_sleeping": state.snapshot().asleep,
        "build_info": concat!("outcore ", env!("CARGO_PKG_VERSION")),
    }))
}

/// What the page draws.
pub(crate) async fn stats(State(state): State<Arc<ServerState>>) -> Response {
    let Snapshot { statistics, running, waiting, asleep } = state.snapshot();
    let tier = |(TierBytes { name, bytes }, budget): (TierBytes, TierBytes)| {
        let own = statistics.accounts.iter().filter(|entry| entry.tier.name() == name);
        let accounts: Vec<(String, u64)> = match name {
            "disk" => vec![("context".into(), bytes.0)],
            _ => own.map(|entry| (entry.account.to_string(), entry.bytes.0)).collect(),
        };
        json!({"name": name, "bytes": bytes.0, "budget": budget.bytes.0, "accounts": accounts})
    };
    let progress = |it: &Progress| json!({"prompt_tokens": it.prompt, "read": it.prefilled, "written": it.generated});
    ok(json!({
        "tiers": tiers(statistics.bytes).into_iter().zip(tiers(statistics.budgets)).map(tier).collect::<Value>(),
        "weights_on_disk_bytes": statistics.weights_on_disk.0,
        "running": running.iter().map(progress).collect::<Value>(),
        "waiting": waiting,
        "request_bytes": state.budget.held(),
        "request_budget_bytes": state.budget.bytes,
        "asleep": asleep,
        "generated_tokens": state.metrics.generated_tokens.get(),
        "cache_hit_rate": state.metrics.cache_hit_rate(),
        "expert_hit_rate": statistics.expert_hit_rate,
    }))
}

/// Takes llama.cpp's fields, and vLLM's.
pub(crate) fn tokenize(body: &Field, state: &Arc<ServerState>, scratch: &ScratchBudget) -> ApiResult<JsonBody> {
    /// With their pieces, so many tokens make about one chunk.
    const CHUNK_TOKENS: usize = 256;
    let field = body.agreed(&["content", "prompt"])?;
    let tokenizer = state.tokenizer();
    let with_bos = body.any(&["add_special", "add_special_tokens"]).flag(false)?;
    let with_pieces = body.get("with_pieces").flag(false)?;
    crate::api::refuse_unless(
        body,
        &[("parse_special", "true"), ("messages", "null"), ("return_token_strs", "false")],
    )?;
    let ids = tokenizer.encode_within(field.text()?, scratch.left());
    let ids = ids.map_err(|error| scratch.failure(&field.path, error))?;
    let ids: Box<[u32]> = if with_bos { tokenizer.with_bos(ids) } else { ids }.into();
    let count = ids.len();
    let held_bytes = size_of_val(&*ids);
    scratch.take(held_bytes)?;
    let end = format!(r#"],"count":{count},"max_model_len":{}}}"#, state.context);
    let state = state.clone();
    let tokens = (0..count).step_by(CHUNK_TOKENS).map(move |first| {
        let token = |&id: &u32| listed_token(id, with_pieces.then(|| state.tokenizer().bytes(id))).to_string();
        let tokens: Vec<String> = ids[first..].iter().take(CHUNK_TOKENS).map(token).collect();
        format!("{}{}", if first == 0 { "" } else { "," }, tokens.join(","))
    });
    let chunks = [r#"{"tokens":["#.into()].into_iter().chain(tokens).chain([end]);
    Ok(JsonBody { chunks: Box::new(chunks), held_bytes, length: None })
}

fn listed_token(id: u32, piece: Option<&[u8]>) -> Value {
    match piece.map(|bytes| str::from_utf8(bytes).map_err(|_| bytes)) {
        None => json!(id),
        Some(Ok(text)) => json!({"id": id, "piece": text}),
        Some(Err(bytes)) => json!({"id": id, "piece": bytes}),
    }
}

pub(crate) fn detokenize(body: &Field, state: &Arc<ServerState>, scratch: &ScratchBudget) -> ApiResult<JsonBody> {
    let field = body.get("tokens");
    let tokenizer = state.tokenizer();
    field.value.as_array().ok_or_else(|| field.expected("a list of ids"))?;
    let ids = token_ids(&field, tokenizer.vocabulary_size())?;
    Ok(json!({"content": scratch.decode(tokenizer, &ids)?}).into())
}
