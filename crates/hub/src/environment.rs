//! The environment variables of Hugging Face's own tools, read as huggingface_hub reads them.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);

/// An environment variable, where an empty one counts as unset.
pub fn setting(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn is_on(name: &str) -> bool {
    setting(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

/// The variable that forbids asking the hub, if one does.
pub fn offline_switch() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .into_iter()
        .find(|name| setting(name).is_some())
        .filter(|name| is_on(name))
}

/// Whether the user wants to see the progress of downloads.
pub fn wants_progress() -> bool {
    !is_on("HF_HUB_DISABLE_PROGRESS_BARS")
}

/// The Hugging Face cache: the folder of all repositories.
pub fn cache_folder() -> Result<PathBuf> {
    (path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home()?.join("hub"))))
        .context("there is no home folder to keep models in\n  set HF_HOME")
}

pub fn endpoint() -> String {
    setting("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into())
}

/// The longest silence of a server.
pub fn timeout() -> Result<Duration> {
    let Some(text) = setting("HF_HUB_DOWNLOAD_TIMEOUT") else { return Ok(DEFAULT_TIMEOUT) };
    match text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()) {
        Some(Duration::ZERO) => Ok(DEFAULT_TIMEOUT),
        timeout => {
            timeout.with_context(|| format!("HF_HUB_DOWNLOAD_TIMEOUT is {text:?}\n  set it to a number of seconds"))
        }
    }
}

pub struct Token {
    pub secret: String,
    /// The variable or file that holds it.
    pub source: String,
}

pub fn token() -> Option<Token> {
    let in_variable = |name: &str| Some(Token { secret: setting(name)?, source: name.into() });
    let in_file = || {
        let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        let secret = fs::read_to_string(&file).ok()?.trim_start_matches('\u{feff}').trim().to_owned();
        Some(Token { secret, source: file.display().to_string() })
    };
    let token = in_variable("HF_TOKEN").or_else(|| in_variable("HUGGING_FACE_HUB_TOKEN")).or_else(in_file);
    token.filter(|token| !token.secret.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

/// Where Hugging Face's own tools keep their token and, by default, their cache.
fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

/// A path with `~` and `$NAME` expanded, since no shell has seen one that a container or a service's file sets.
fn path(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    let Some(text) = value.to_str() else { return Some(value.into()) };
    let user_folder = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(text, user_folder, |name| env::var(name).ok()).into_owned().into())
}
