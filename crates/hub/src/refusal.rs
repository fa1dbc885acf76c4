//! What a server's refusal means, and what the user can do about it.

use anyhow::anyhow;

use crate::client::{Response, header};
use crate::environment::Token;

pub const CHECK_PROXY: &str = "check the proxy's address, user and password, or list the host in NO_PROXY";
const MAX_QUOTED_CHARACTERS: usize = 400;

pub struct Refusal<'a> {
    /// Who answered with which status.
    pub cause: String,
    pub response: &'a Response,
    pub id: &'a str,
    /// The repository's web page.
    pub page: String,
    pub token: Option<&'a Token>,
    /// False for a server that the hub redirected to, which has not seen the token.
    pub is_from_hub: bool,
}

impl Refusal<'_> {
    pub fn explain(&self) -> anyhow::Error {
        let Self { cause, response, id, page, token, is_from_hub } = self;
        let cause = self.quoted().map_or(cause.clone(), |message| format!("{cause}: {message}"));
        let is_gated = header(response, "x-error-code") == Some("GatedRepo");
        let is_invalid = header(response, "x-error-message").is_some_and(|text| text.contains("Invalid credentials"));
        let source = token.map(|token| &token.source);
        match (response.status().as_u16(), source) {
            (407, _) => anyhow!("{cause}\n  {CHECK_PROXY}"),
            _ if !is_from_hub => {
                anyhow!("{cause}\n  the hub redirects there: check that your network allows that host")
            }
            (401, Some(source)) if is_invalid => anyhow!(
                "the token in {source} is not valid or has expired; {cause}\n  \
                 put a new one there, or none for a public model"
            ),
            (_, Some(source)) if is_gated => anyhow!(
                "{id} is gated, and the token in {source} has no access to it; {cause}\n  \
                 ask for access at {page} with that token's account, and check that the token is valid and may \
                 read gated repositories"
            ),
            (_, None) if is_gated => {
                anyhow!("{id} is gated; {cause}\n  ask for access at {page}, then set HF_TOKEN to a token of yours")
            }
            // The hub gives one answer for a private repository and for none, so as not to give private ones away.
            (401 | 403 | 404, Some(source)) => anyhow!(
                "the hub does not have it, or does not let you read it; {cause}\n  \
                 check the spelling, and that the token in {source} may read {id}"
            ),
            (401 | 403 | 404, None) => anyhow!(
                "the hub does not have it, or does not let you read it; {cause}\n  \
                 check the spelling; for a private or gated model, set HF_TOKEN"
            ),
            _ => anyhow!("{cause}\n  check HF_ENDPOINT, or try again later"),
        }
    }

    /// The server's own words, made safe to print.
    fn quoted(&self) -> Option<String> {
        let message = header(self.response, "x-error-message")?;
        let message = self.token.map_or(message.into(), |token| message.replace(&token.secret, "***"));
        Some(format!("{:?}", message.chars().take(MAX_QUOTED_CHARACTERS).collect::<String>()))
    }
}
