//! Who may use the server.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::admission::refuse;
use crate::error::{ApiError, ErrorFormat};
use crate::{ServerState, Settings, page};

/// Whether a path needs no key: a router's probe, and the files of the page, which asks for it.
fn is_public(path: &str) -> bool {
    path == "/health" || page::has_file(path)
}

pub(crate) fn error_format(path: &str, headers: &HeaderMap) -> ErrorFormat {
    let named = path.starts_with("/v1/models") && headers.contains_key("anthropic-version");
    if named || path.starts_with("/v1/messages") { ErrorFormat::Anthropic } else { ErrorFormat::OpenAi }
}

pub(crate) async fn guard(State(state): State<Arc<ServerState>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let settings = &state.settings;
    let origin = headers.get(header::ORIGIN).cloned();
    let requested_headers = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let listed = origin.as_ref().is_some_and(|origin| is_listed(settings, origin));
    let error_format = error_format(request.uri().path(), headers);
    let preflight = listed && request.method() == Method::OPTIONS;
    let refusal = if origin.is_some() && !listed && !is_own_page(settings, headers) {
        let message = "a web page from this origin may not use the server; start it with --allow-origin ORIGIN";
        Some(ApiError::new(StatusCode::FORBIDDEN, message))
    } else if !preflight && !is_public(request.uri().path()) && !has_key(settings, headers) {
        let message = "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as x-api-key";
        Some(ApiError { code: Some("invalid_api_key"), ..ApiError::new(StatusCode::UNAUTHORIZED, message) })
    } else {
        None
    };
    let mut response = match refusal {
        Some(failure) => refuse(request.into_body(), failure).await.response(error_format),
        None if preflight => StatusCode::NO_CONTENT.into_response(),
        None => next.run(request).await,
    };
    state.metrics.count_response(response.status());
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.extend(origin.filter(|_| listed).map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    headers.extend(
        requested_headers
            .filter(|_| preflight)
            .map(|requested_headers| (header::ACCESS_CONTROL_ALLOW_HEADERS, requested_headers)),
    );
    response
}

fn is_listed(settings: &Settings, origin: &HeaderValue) -> bool {
    let same = |listed: &str| listed.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin.as_bytes());
    settings.origins.iter().any(|listed| listed == "*" || same(listed))
}

/// Any site can point its own name at this machine, so a name proves nothing unless a key is needed too.
fn is_own_page(settings: &Settings, headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let own = text(header::ORIGIN).and_then(|origin| origin.split_once("://")).map(|(_, authority)| authority);
    let host = own.filter(|_| own == text(header::HOST)).and_then(|host| host.parse::<Authority>().ok());
    host.is_some_and(|host| {
        let name = host.host().trim_matches(['[', ']']);
        settings.api_key.is_some() || name == "localhost" || name.parse::<IpAddr>().is_ok()
    })
}

fn has_key(settings: &Settings, headers: &HeaderMap) -> bool {
    let Some(key) = &settings.api_key else { return true };
    let text = |name: &str| headers.get(name).and_then(|value| str::from_utf8(value.as_bytes()).ok());
    let bearer =
        text("authorization").and_then(|it| it.split_once(' ')).filter(|it| it.0.eq_ignore_ascii_case("bearer"));
    // Hashes compare in constant time.
    let matches = |given: &str| blake3::hash(given.trim().as_bytes()) == blake3::hash(key.as_bytes());
    bearer.map(|it| it.1).into_iter().chain(text("x-api-key")).any(matches)
}
