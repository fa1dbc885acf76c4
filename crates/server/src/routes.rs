//! The routes, and the way of a request that generates.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Router, middleware};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::time::timeout;

use crate::answer::{Answer, Update};
use crate::api::{Api, Chat, Completions, Frames, Messages, Responses, apply_template, count_tokens};
use crate::error::{Failure, Shape, json_response};
use crate::field::{self, Field, Read};
use crate::worker::Task;
use crate::{Shared, gate, operations};

/// The page may load and reach nothing but this server, and no other may frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

type Route = MethodRouter<Arc<Shared>>;

pub(crate) fn router(shared: Arc<Shared>) -> Router {
    let missing = |status, message: &'static str| {
        async move |request: Request| {
            let shape = gate::shape(request.uri().path(), request.headers());
            gate::refuse(request.into_body(), Failure::new(status, message)).await.response(shape)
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
        .layer(middleware::from_fn_with_state(shared.clone(), gate::guard))
        .with_state(shared)
}

fn file(kind: &'static str, text: &'static str) -> Route {
    get(async move || ([(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, POLICY)], text))
}

/// A route that needs no engine.
fn computed(shape: Shape, compute: fn(&Field, &Shared) -> Read<Value>) -> Route {
    post(async move |State(shared), body| {
        match prepare(shared, body, move |body, shared| compute(body, shared)).await {
            Ok((value, _)) => json_response(StatusCode::OK, &value),
            Err(failure) => failure.response(shape),
        }
    })
}

/// Admits a request and gives its body to `work`, on a thread where that holds up no other request.
async fn prepare<T: Send + 'static>(
    shared: Arc<Shared>,
    body: Body,
    work: impl FnOnce(&Field, &Arc<Shared>) -> Read<T> + Send + 'static,
) -> Read<(T, OwnedSemaphorePermit)> {
    let admitted = gate::admit(&shared, body).await?;
    let read = move || {
        // All of it moves here, so that its bytes stay charged.
        let admitted = admitted;
        let json = field::parse(&admitted.body, shared.context)?;
        Ok((work(&Field::body(&json)?, &shared)?, admitted.place))
    };
    let panicked = |_| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "the request could not be read; report this");
    tokio::task::spawn_blocking(read).await.map_err(panicked)?
}

async fn generate<A: Api>(State(shared): State<Arc<Shared>>, body: Body) -> Response {
    answer::<A>(shared, body).await.unwrap_or_else(|failure| failure.response(A::SHAPE))
}

async fn answer<A: Api>(shared: Arc<Shared>, body: Body) -> Read<Response> {
    let arrived = Instant::now();
    let read = |body: &Field, shared: &Arc<Shared>| {
        let (api, order) = A::read(body, shared)?;
        let (choices, tokens) = order.choices(shared)?;
        let mut answer = Answer::new(shared.clone(), order.model, tokens, [choices.len(), order.choices]);
        (answer.has_logprobs, answer.shows_reasoning) = (order.logprobs.is_some(), api.shows_reasoning());
        Ok((api, answer, choices, order.stream))
    };
    let ((api, mut answer, choices, streams), place) = prepare(shared.clone(), body, read).await?;
    let ((sender, mut updates), place) = (mpsc::unbounded_channel(), Arc::new(place));
    for (index, choice) in choices.into_iter().enumerate() {
        let task = Task { index, choice, updates: sender.clone(), arrived, place: place.clone() };
        shared.tasks.send(task).map_err(|_| Failure::stopping())?;
    }
    drop((sender, place));
    if streams {
        return Ok(stream(api, answer, updates));
    }
    // If the client leaves, this future is dropped, and the worker sees the channel close.
    while !answer.is_finished() {
        let (choice, event) = updates.recv().await.unwrap_or_else(|| Err(Failure::stopping()))?;
        answer.add(choice, event, &mut |_, _| ());
    }
    Ok(json_response(StatusCode::OK, &api.whole(&answer)))
}

fn stream<A: Api>(api: A, answer: Answer, updates: UnboundedReceiver<Update>) -> Response {
    let mut frames = Frames::default();
    api.start(&answer, &mut frames);
    let (first, ping) = (frames.take(), answer.shared.settings.ping);
    let next = move |state: Option<(A, Answer, UnboundedReceiver<Update>, Frames)>| async move {
        let (api, mut answer, mut updates, mut frames) = state?;
        let fill = async {
            while frames.is_empty() {
                let (choice, event) = updates.recv().await.unwrap_or_else(|| Err(Failure::stopping()))?;
                answer.add(choice, event, &mut |answer, change| api.change(answer, choice, change, &mut frames));
                if answer.is_finished() {
                    api.end(&answer, &mut frames);
                }
            }
            Ok(())
        };
        let filled = timeout(ping, fill).await;
        match &filled {
            Ok(Ok(())) => {}
            Ok(Err(failure)) => api.fail(&answer, failure, &mut frames),
            Err(_) => api.ping(&mut frames),
        }
        let (text, goes_on) = (frames.take(), !answer.is_finished() && !matches!(filled, Ok(Err(_))));
        Some((text, goes_on.then_some((api, answer, updates, frames))))
    };
    let texts = stream::iter([first]).chain(stream::unfold(Some((api, answer, updates, frames)), next));
    // The second header keeps nginx from holding the stream back.
    let headers = [("content-type", "text/event-stream"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(texts.map(Ok::<_, Infallible>))).into_response()
}
