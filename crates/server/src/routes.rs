//! The routes.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use axum::{Router, middleware};

use crate::admission::{self, Admitted};
use crate::api::{Chat, Completions, Infill, Messages, Responses, apply_template, count_tokens};
use crate::error::{ApiError, ApiResult, ErrorFormat, MemoryUse};
use crate::field::Field;
use crate::generation::generate;
use crate::outgoing::{JsonBody, chunked_json};
use crate::preprocessing::{ScratchBudget, preprocess};
use crate::{ServerState, access, markdown, operations, page};

type Route = MethodRouter<Arc<ServerState>>;

pub(crate) fn router(state: Arc<ServerState>) -> Router {
    let missing = |status, message: &'static str| {
        async move |request: Request| {
            let error_format = access::error_format(request.uri().path(), request.headers());
            admission::refuse(request.into_body(), ApiError::new(status, message)).await.response(error_format)
        }
    };
    Router::new()
        .route("/v1/chat/completions", post(generate::<Chat>))
        .route("/v1/completions", post(generate::<Completions>))
        .route("/infill", post(generate::<Infill>))
        .route("/v1/responses", post(generate::<Responses>))
        .route("/v1/messages", post(generate::<Messages>))
        .route("/v1/messages/count_tokens", computed(ErrorFormat::Anthropic, count_tokens))
        .route("/v1/models", get(operations::models))
        .route("/v1/models/{*name}", get(operations::model))
        .route("/tokenize", computed(ErrorFormat::OpenAi, operations::tokenize))
        .route("/detokenize", computed(ErrorFormat::OpenAi, operations::detokenize))
        .route("/apply-template", computed(ErrorFormat::OpenAi, apply_template))
        .route("/health", get(operations::health))
        .route("/metrics", get(operations::metrics))
        .route("/props", get(operations::props))
        .route("/stats", get(operations::stats))
        .route("/markdown", computed(ErrorFormat::OpenAi, markdown::render))
        .merge(page::router())
        .fallback(missing(
            StatusCode::NOT_FOUND,
            "there is no such route; OpenAI's clients need a base URL that ends in /v1",
        ))
        .method_not_allowed_fallback(missing(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method"))
        .layer(middleware::from_fn_with_state(state.clone(), access::guard))
        .with_state(state)
}

type Compute = fn(&Field, &Arc<ServerState>, &ScratchBudget) -> ApiResult<JsonBody>;

/// A route that needs no engine.
fn computed(error_format: ErrorFormat, compute: Compute) -> Route {
    post(async move |State(state), request| {
        respond(state, request, compute).await.unwrap_or_else(|failure| failure.response(error_format))
    })
}

async fn respond(state: Arc<ServerState>, request: Request, compute: Compute) -> ApiResult<Response> {
    let Admitted { queue_permit, body, connection_guard, .. } = admission::admit(&state, request).await?;
    let JsonBody { chunks, held_bytes, length } = preprocess(&state, body, compute).await?;
    drop(queue_permit);
    let charge = state.budget.replies.account().charge(held_bytes);
    let charge = charge.map_err(MemoryUse::Reply.error())?;
    let chunks = chunks.inspect(move |_| {
        let _held_by_the_body = &charge;
    });
    Ok(chunked_json(chunks, length, Arc::new(connection_guard)))
}
