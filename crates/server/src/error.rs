//! A request's failure, in each API's format.

use std::fmt::Display;

use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use outcore::{Bytes, Error, TextError};
use serde_json::{Value, json};

use crate::pool::Shortage;

pub(crate) type ApiResult<T> = Result<T, ApiError>;

/// Routers try a 5xx again on another worker, so whatever is the request's own fault must be a 4xx.
#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub param: Option<String>,
    pub code: Option<&'static str>,
    /// Set if the prompt is longer than the context.
    pub overflow: Option<ContextOverflow>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ContextOverflow {
    prompt_tokens: usize,
    context: usize,
}

/// The API whose JSON a route's errors follow.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ErrorFormat {
    OpenAi,
    Anthropic,
}

/// What a request wants memory for.
#[derive(Clone, Copy)]
pub(crate) enum MemoryUse {
    Queue,
    Preprocessing,
    Reply,
}

impl MemoryUse {
    /// The error of a request that lacks memory for this use.
    pub fn error(self) -> impl Fn(Shortage) -> ApiError + Copy {
        move |shortage| ApiError::of_shortage(self, shortage)
    }
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string().replace("\n  ", "; "), param: None, code: None, overflow: None }
    }

    pub fn invalid(param: &str, message: impl Display) -> Self {
        Self { param: Some(param.into()), ..Self::new(StatusCode::BAD_REQUEST, format_args!("{param}: {message}")) }
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn busy(cause: &str) -> Self {
        let failure = Self::new(StatusCode::TOO_MANY_REQUESTS, format_args!("{cause}; try again shortly"));
        Self { code: Some("rate_limit_exceeded"), ..failure }
    }

    pub fn of_shortage(memory_use: MemoryUse, shortage: Shortage) -> Self {
        let Shortage::TooLarge { needed, limit } = shortage else {
            return Self::busy("other requests hold the memory that --ram leaves for requests");
        };
        let (status, purpose, way_out) = match memory_use {
            MemoryUse::Queue => (StatusCode::PAYLOAD_TOO_LARGE, "to wait in the queue", "send less"),
            MemoryUse::Preprocessing => (StatusCode::PAYLOAD_TOO_LARGE, "to be read", "send less"),
            MemoryUse::Reply => (
                StatusCode::BAD_REQUEST,
                "for its reply",
                "ask for fewer choices, tokens or logprobs, read a stream as it comes",
            ),
        };
        let message = format!(
            "this request needs at least {} of RAM {purpose}, and the server allows it {}; {way_out}, or start the \
             server with a larger --ram",
            Bytes::of(needed).rounded_up(),
            Bytes::of(limit).rounded_down()
        );
        Self::new(status, message)
    }

    pub fn stopping() -> Self {
        Self::unavailable("the server is stopping; use another, or start it again")
    }

    /// Converts an error that the field `param` has caused.
    pub fn of_input(param: &str, error: impl Into<Error>) -> Self {
        match error.into() {
            Error::PromptTooLong { tokens, context } => {
                let message = format!(
                    "the prompt of {tokens} tokens exceeds the available context size of {context} tokens; shorten it, \
                     or start the server with a larger --ctx-size"
                );
                let code = Some("context_length_exceeded");
                let overflow = Some(ContextOverflow { prompt_tokens: tokens, context });
                Self { code, overflow, ..Self::invalid(param, message) }
            }
            error => Self::invalid(param, error),
        }
    }

    pub fn of_engine(error: &Error) -> Self {
        let status = match error {
            Error::Text(TextError::Grammar(_)) => StatusCode::BAD_REQUEST,
            error if error.is_fatal() => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }

    pub fn body(&self, error_format: ErrorFormat) -> Value {
        let kind = match (self.status.as_u16(), error_format) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (404, _) => "not_found_error",
            (413, ErrorFormat::Anthropic) => "request_too_large",
            (429, _) => "rate_limit_error",
            (500.., ErrorFormat::Anthropic) => "api_error",
            (500.., ErrorFormat::OpenAi) => "server_error",
            _ => "invalid_request_error",
        };
        match (error_format, self.overflow) {
            (ErrorFormat::OpenAi, _) => {
                json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
            }
            (ErrorFormat::Anthropic, overflow) => {
                let too_long = |ContextOverflow { prompt_tokens, context }| {
                    format!("prompt is too long: {prompt_tokens} tokens > {context} maximum")
                };
                let message = overflow.map_or(self.message.clone(), too_long);
                json!({"type": "error", "error": {"type": kind, "message": message}})
            }
        }
    }

    pub fn response(&self, error_format: ErrorFormat) -> Response {
        let mut response = json_response(self.status, &self.body(error_format));
        let advice = match self.status.as_u16() {
            401 => Some((WWW_AUTHENTICATE, "Bearer")),
            429 => Some((RETRY_AFTER, "1")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, axum::http::HeaderValue::from_static(value))));
        response
    }
}

pub(crate) fn json_response(status: StatusCode, body: &Value) -> Response {
    (status, [(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
