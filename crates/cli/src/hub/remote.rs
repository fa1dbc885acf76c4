//! One repository on the Hugging Face hub, at the commit that was its newest when it was opened.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::{Agent, AgentBuilder, RedirectAuthHeaders, Response};

use super::{home, setting};
use crate::terminal;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The longest silence. A mirror may fetch a whole file before it sends the first byte.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_LISTING_BYTES: u64 = 16 << 20;

pub struct Remote {
    client: Client,
    id: String,
    commit: String,
    files: Vec<Entry>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
pub struct Entry {
    path: String,
    size: u64,
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

impl Entry {
    /// The hash that names the file in the cache.
    pub fn blob(&self) -> &str {
        self.lfs.as_ref().map_or(&self.oid, |lfs| &lfs.oid)
    }
}

impl Remote {
    pub fn open(id: String) -> Result<Self> {
        let client = Client::from_environment();
        let Revision { sha: commit } = client.json(&format!("api/models/{id}/revision/main"))?;
        ensure!(is_hash(&commit), "{} gave {commit:?} as its commit\n  check HF_ENDPOINT", client.endpoint);
        let mut files: Vec<Entry> = client.json(&format!("api/models/{id}/tree/{commit}?recursive=true"))?;
        // These become paths in the cache.
        let stays_inside = |path: &str| Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
        files.retain(|file| stays_inside(&file.path) && is_hash(file.blob()));
        Ok(Self { client, id, commit, files })
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn paths(&self) -> Vec<String> {
        self.files.iter().map(|file| file.path.clone()).collect()
    }

    pub fn file(&self, path: &str) -> Result<&Entry> {
        let found = self.files.iter().find(|file| file.path == path);
        found.with_context(|| format!("{} has no {path}\n  use another repository of this model", self.id))
    }

    /// Appends to `partial` the rest of `file`.
    pub fn download(&self, file: &Entry, partial: &mut File) -> Result<()> {
        let Entry { path, size, .. } = file;
        let held = partial.metadata()?.len();
        if held == *size {
            return Ok(());
        }
        let address = format!("{}/resolve/{}/{path}", self.id, self.commit);
        let response = (self.client.get(&address, if held < *size { held } else { 0 }))
            .map_err(|cause| anyhow!("cannot download {path}: {cause}"))?;
        // A server may ignore the range and send the whole file.
        let start = if response.status() == 206 { held } else { 0 };
        partial.set_len(start)?;
        let bar = terminal::download_bar(path, start, *size);
        let copied = io::copy(&mut bar.wrap_read(response.into_reader().take(size.saturating_sub(start))), partial);
        let cause = match copied {
            Ok(copied) if start + copied == *size => return Ok(()),
            Ok(_) => "the server sent no more".into(),
            Err(error) => error.to_string(),
        };
        let held = partial.metadata()?.len();
        bail!("the download of {path} stopped at {held} of {size} bytes: {cause}\n  run the command again to resume")
    }
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|digit| digit.is_ascii_hexdigit())
}

struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    fn from_environment() -> Self {
        let agent = AgentBuilder::new()
            .user_agent(concat!("outcore/", env!("CARGO_PKG_VERSION")))
            .try_proxy_from_env(true)
            .timeout_connect(CONNECT_TIMEOUT)
            .timeout_read(READ_TIMEOUT)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost);
        let endpoint = setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let token = setting("HF_TOKEN").or_else(|| fs::read_to_string(home()?.join("token")).ok());
        Self { agent: agent.build(), endpoint: endpoint.trim_end_matches('/').into(), token }
    }

    /// Asks for `address` from byte `start` on.
    fn get(&self, address: &str, start: u64) -> Result<Response> {
        let endpoint = &self.endpoint;
        let mut request = self.agent.get(&format!("{endpoint}/{address}"));
        if let Some(token) = &self.token {
            request = request.set("Authorization", &format!("Bearer {}", token.trim()));
        }
        if start > 0 {
            request = request.set("Range", &format!("bytes={start}-"));
        }
        request.call().map_err(|error| match error {
            // The hub answers 401 for a repository that does not exist, so as not to give private ones away.
            ureq::Error::Status(status @ (401 | 403 | 404), _) => anyhow!(
                "{endpoint} does not have it or does not let you read it (HTTP {status})\n  \
                 check the spelling; for a private or gated model, set HF_TOKEN"
            ),
            ureq::Error::Status(status, _) => anyhow!("{endpoint} answered HTTP {status}\n  try again later"),
            // The library's own message would quote the header.
            error if error.kind() == ureq::ErrorKind::BadHeader => {
                anyhow!("a header to or from {endpoint} is malformed\n  check HF_TOKEN and HF_ENDPOINT")
            }
            error => anyhow!("the hub cannot be reached: {error}\n  check the spelling, the network and HF_ENDPOINT"),
        })
    }

    fn json<T: DeserializeOwned>(&self, address: &str) -> Result<T> {
        let body = io::BufReader::new(self.get(address, 0)?.into_reader().take(MAX_LISTING_BYTES));
        serde_json::from_reader(body)
            .map_err(|error| anyhow!("{} gave no list of files: {error}\n  check HF_ENDPOINT", self.endpoint))
    }
}
