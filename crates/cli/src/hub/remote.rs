//! One repository on the Hugging Face hub, at the commit that was its newest when it was opened.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ring::digest::{self, SHA256};
use serde::Deserialize;
use ureq::{Agent, AgentBuilder, RedirectAuthHeaders, Response};

use super::{home, setting};
use crate::terminal;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The longest silence. A mirror may fetch a whole file before it sends the first byte.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_LISTING_BYTES: u64 = 16 << 20;
/// The hub lists 1,000 files on each.
const MAX_PAGES: usize = 100;

pub struct Remote {
    client: Client,
    id: String,
    commit: String,
    files: Vec<Entry>,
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
        self.sha256().unwrap_or(&self.oid)
    }

    /// Only large files have one, and a gated repository hides it from those who may not download.
    fn sha256(&self) -> Option<&str> {
        self.lfs.as_ref().map(|lfs| lfs.oid.as_str()).filter(|oid| is_hash(oid))
    }

    fn address(&self, id: &str, revision: &str) -> String {
        format!("{id}/resolve/{revision}/{}", self.path.replace('%', "%25").replace('#', "%23").replace('?', "%3F"))
    }
}

impl Remote {
    pub fn open(id: String) -> Result<Self> {
        let client = Client::from_environment();
        let commit = client.newest_commit(&id)?;
        let mut files = client.listing(&format!("api/models/{id}/tree/{commit}"))?;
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

    /// Appends to `partial` the rest of `file`, and checks the whole. Gives the bytes downloaded.
    pub fn download(&self, file: &Entry, partial: &mut File) -> Result<u64> {
        let Entry { path, size, .. } = file;
        let held = partial.metadata()?.len();
        let held = if held <= *size { held } else { 0 };
        let address = file.address(&self.id, &self.commit);
        let response = (held < *size).then(|| self.client.ask("GET", &address, held)).transpose();
        let response = response.map_err(|cause| anyhow!("cannot download {path}: {cause}"))?;
        // A server may ignore the range and send the whole file.
        let start = if response.as_ref().is_none_or(|response| response.status() == 206) { held } else { 0 };
        partial.set_len(start)?;
        partial.rewind()?;
        let mut hash = Hashing(io::sink(), digest::Context::new(&SHA256));
        io::copy(partial, &mut hash)?;

        let mut out = Hashing(&*partial, hash.1);
        if let Some(response) = response {
            let bar = terminal::download_bar(path, start, *size);
            let copied = io::copy(&mut bar.wrap_read(response.into_reader().take(size - start)), &mut out);
            let held = partial.metadata()?.len();
            let cause = copied.map_or_else(|error| error.to_string(), |_| "the server sent no more".into());
            ensure!(
                held == *size,
                "the download of {path} stopped at {held} of {size} bytes: {cause}\n  run the command again to resume"
            );
        }
        let found: String = out.1.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        if file.sha256().is_some_and(|expected| !expected.eq_ignore_ascii_case(&found)) {
            partial.set_len(0)?;
            bail!(
                "{path} arrived damaged: its SHA-256 is not the hub's\n  run the command again to download it afresh"
            );
        }
        Ok(size - start)
    }
}

/// Hashes what passes through it.
struct Hashing<W>(W, digest::Context);

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&written| self.1.update(&bytes[..written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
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
        let token_file = setting("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(home()?.join("token")));
        let token = setting("HF_TOKEN").or_else(|| fs::read_to_string(token_file?).ok());
        let token = token.map(|token| token.trim_start_matches('\u{feff}').trim().to_owned());
        let token = token.filter(|token| !token.is_empty());
        Self { agent: agent.build(), endpoint: endpoint.trim_end_matches('/').into(), token }
    }

    /// Asks for `address` from byte `start` on.
    fn ask(&self, method: &str, address: &str, start: u64) -> Result<Response> {
        let endpoint = &self.endpoint;
        let mut request = self.agent.request(method, &format!("{endpoint}/{address}"));
        if let Some(token) = &self.token {
            request = request.set("Authorization", &format!("Bearer {token}"));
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

    /// Asks a file, since a mirror's record of the repository may name a commit whose files it does not hold.
    fn newest_commit(&self, id: &str) -> Result<String> {
        let files = self.listing(&format!("api/models/{id}/tree/main"))?;
        // Folders have no size, and large files come from another host, which knows no commits.
        let small = files.iter().find(|file| file.size > 0 && file.lfs.is_none());
        let small = small.with_context(|| format!("{id} lists no small file\n  download the model by other means"))?;
        let response = self.ask("HEAD", &small.address(id, "main"), 0)?;
        let commit = response.header("X-Repo-Commit").unwrap_or_default();
        ensure!(is_hash(commit), "{} gave {commit:?} as its commit\n  check HF_ENDPOINT", self.endpoint);
        Ok(commit.into())
    }

    fn listing(&self, address: &str) -> Result<Vec<Entry>> {
        let (mut files, mut query) = (Vec::new(), "recursive=true".to_owned());
        for _ in 0..MAX_PAGES {
            let response = self.ask("GET", &format!("{address}?{query}"), 0)?;
            // Only the link's query is taken: a mirror may name the hub itself, and the token is for the endpoint.
            let link =
                response.header("Link").and_then(|links| links.split(',').find(|link| link.contains("\"next\"")));
            let next = link.and_then(|link| Some(link.split_once('?')?.1.split_once('>')?.0.to_owned()));
            files.extend(self.entries(response)?);
            let Some(next) = next else { return Ok(files) };
            query = next;
        }
        bail!("{} lists more than {MAX_PAGES} pages of files\n  download the model by other means", self.endpoint)
    }

    fn entries(&self, response: Response) -> Result<Vec<Entry>> {
        let body = io::BufReader::new(response.into_reader().take(MAX_LISTING_BYTES));
        serde_json::from_reader(body)
            .map_err(|error| anyhow!("{} gave no list of files: {error}\n  check HF_ENDPOINT", self.endpoint))
    }
}
