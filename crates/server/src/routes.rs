//! The routes.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Router, middleware};
use futures_util::{StreamExt, stream};
use tokio::task::yield_now;

use crate::admission::{self, Admitted};
use crate::api::{Chat, Completions, Messages, Responses, apply_template, count_tokens};
use crate::error::{Failure, Need, Shape};
use crate::field::{Field, Read};
use crate::generation::generate;
use crate::outgoing::{Computed, seated};
use crate::preparation::{Allowance, prepare};
use crate::{Shared, access, operations};

/// The page may load and reach nothing but this server, and no other may frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

type Route = MethodRouter<Arc<Shared>>;

pub(crate) fn router(shared: Arc<Shared>) -> Router {
    let missing = |status, message: &'static str| {
        async move |request: Request| {
            let shape = access::shape(request.uri().path(), request.headers());
            admission::refuse(request.into_body(), Failure::new(status, message)).await.response(shape)
        }
    };
    Router::new()
        .route("/v1/chat/completions", post(generate::<Chat>))
        .route("/v1/completions", post(generate::<Completions>))
        .route("/v1/responses", post(generate::<Responses>))
        .route("/v1/messages", post(generate::<Messages>))
        .route("/v1/messages/count_tokens", computed(Shape::Anthropic, count_tokens))
        .route("/v1/models", get(operations::models))
        .route("/v1/models/{*name}", get(operations::model))
        .route("/tokenize", computed(Shape::OpenAi, operations::tokenize))
        .route("/detokenize", computed(Shape::OpenAi, operations::detokenize))
        .route("/apply-template", computed(Shape::OpenAi, apply_template))
        .route("/health", get(operations::health))
        .route("/metrics", get(operations::metrics))
        .route("/props", get(operations::props))
        .route("/stats", get(operations::stats))
        .route("/", file("text/html; charset=utf-8", include_str!("page/page.html")))
        .route("/page.css", file("text/css; charset=utf-8", include_str!("page/page.css")))
        .route("/page.js", file("text/javascript; charset=utf-8", include_str!("page/page.js")))
        .fallback(missing(
            StatusCode::NOT_FOUND,
            "there is no such route; OpenAI's clients need a base URL that ends in /v1",
        ))
        .method_not_allowed_fallback(missing(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method"))
        .layer(middleware::from_fn_with_state(shared.clone(), access::guard))
        .with_state(shared)
}

fn file(kind: &'static str, text: &'static str) -> Route {
    get(async move || ([(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, POLICY)], text))
}

type Compute = fn(&Field, &Arc<Shared>, &Allowance) -> Read<Computed>;

/// A route that needs no engine.
fn computed(shape: Shape, compute: Compute) -> Route {
    post(async move |State(shared), request| {
        respond(shared, request, compute).await.unwrap_or_else(|failure| failure.response(shape))
    })
}

async fn respond(shared: Arc<Shared>, request: Request, compute: Compute) -> Read<Response> {
    let Admitted { place, body, seat, .. } = admission::admit(&shared, request).await?;
    let Computed { chunks, held_bytes, length } = prepare(&shared, body, compute).await?;
    drop(place);
    let charge = shared.budget.replies.account().charge(held_bytes);
    let charge = charge.map_err(|shortage| Failure::of_shortage(Need::Reply, shortage))?;
    let seat = Arc::new(seat);
    let chunks = stream::iter(chunks).then(move |text| {
        let (chunk, _held_by_the_stream) = (seated(text, &seat), &charge);
        async {
            // A client that reads quickly would otherwise keep the thread from `/health`.
            yield_now().await;
            Ok::<_, Infallible>(chunk)
        }
    });
    let length = length.map(|length| [(header::CONTENT_LENGTH, length)]);
    Ok(([(header::CONTENT_TYPE, "application/json")], length, Body::from_stream(chunks)).into_response())
}
