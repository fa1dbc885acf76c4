//! One repository on the Hugging Face hub, at the commit that was its newest when it was opened.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use ureq::BodyReader;
use ureq::http::StatusCode;
use url::Url;

use crate::client::{COMMIT_HEADER, Client, Request, Response, header};
use crate::retry::Failure;
use crate::{Frontend, Name};

const MAX_LISTING_BYTES: u64 = 16 << 20;
/// The hub lists 1,000 files on each.
const MAX_PAGES: usize = 100;

pub struct Remote<'a> {
    pub client: Client<'a>,
    frontend: &'a dyn Frontend,
    id: String,
    commit: String,
    files: BTreeMap<String, Entry>,
}

#[derive(Clone, Deserialize)]
pub struct Entry {
    pub path: String,
    #[serde(default)]
    pub size: u64,
    #[serde(default, rename = "type")]
    kind: String,
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Clone, Deserialize)]
struct Lfs {
    oid: String,
}

impl Entry {
    /// The hash that names the file in the cache.
    pub fn blob(&self) -> &str {
        self.sha256().unwrap_or(&self.oid)
    }

    /// Only large files have one.
    pub fn sha256(&self) -> Option<&str> {
        self.lfs.as_ref().map(|lfs| lfs.oid.as_str()).filter(|oid| is_hash(oid))
    }
}

/// The answer to a request for a range of a file.
pub struct Stream<'a> {
    /// The bytes that are still to come. A server may send fewer than it was asked for, or the whole file.
    pub rest: Range<u64>,
    pub is_whole_file: bool,
    body: BodyReader<'static>,
    client: &'a Client<'a>,
}

impl Stream<'_> {
    /// Reads the next bytes into the start of `buffer`, and gives their place in the file. `None` is the end.
    pub fn next(&mut self, buffer: &mut [u8]) -> Result<Option<Range<u64>>, Failure> {
        let wanted = (self.rest.end - self.rest.start).min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(None);
        }
        let count = match self.body.read(&mut buffer[..wanted]) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            read => read,
        };
        let start = self.rest.start;
        self.rest.start += count.map_err(|error| self.client.broken("the file's server", error.into()))? as u64;
        Ok(Some(start..self.rest.start))
    }
}

impl<'a> Remote<'a> {
    pub fn open(name: &Name, frontend: &'a dyn Frontend) -> Result<Self> {
        let client = Client::new(name.id(), frontend)?;
        let mut remote = Self { client, frontend, id: name.id(), commit: "main".into(), files: BTreeMap::new() };
        remote.commit = remote.newest_commit()?;
        remote.files = remote.listing()?.into_iter().map(|file| (file.path.clone(), file)).collect();
        Ok(remote)
    }

    /// The same commit over connections of its own, since a transfer that fails cancels its client for good.
    pub fn apart(&self) -> Result<Self> {
        let client = Client::new(self.id.clone(), self.frontend)?;
        Ok(Self { client, id: self.id.clone(), commit: self.commit.clone(), files: self.files.clone(), ..*self })
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn paths(&self) -> Vec<String> {
        self.files.keys().cloned().collect()
    }

    pub fn size(&self, path: &str) -> Option<u64> {
        self.files.get(path).map(|file| file.size)
    }

    pub fn files(&self, paths: &[String]) -> Result<Vec<Entry>> {
        paths.iter().map(|path| self.file(path)).collect()
    }

    pub fn file(&self, path: &str) -> Result<Entry> {
        let found = self.files.get(path).cloned();
        let mut file =
            found.with_context(|| format!("{} has no {path}\n  use another repository of this model", self.id))?;
        // A gated repository's list may hide the hash, which the file itself tells to those who may download it.
        if file.lfs.is_some() && file.sha256().is_none() {
            let response = self.head(&file)?;
            let oid = header(&response, "x-linked-etag").unwrap_or_default().trim_matches('"');
            file.lfs = Some(Lfs { oid: oid.into() });
        }
        Ok(file)
    }

    /// One try at `range` of `file`, which is not empty. The hub serves its largest files only in ranges with an end.
    pub fn stream(&self, file: &Entry, range: Range<u64>) -> Result<Stream<'_>, Failure> {
        let response = self.client.send(&self.url(file), &Request::Range(range.clone()))?;
        let is_whole_file = response.status() != StatusCode::PARTIAL_CONTENT;
        let length = response.body().content_length();
        let sent = match header(&response, "content-range") {
            _ if is_whole_file => length.is_none_or(|length| length == file.size).then_some(0..file.size),
            Some(text) => content_range(text, file.size).filter(|sent| sent.contains(&range.start)),
            None => length.map(|length| range.start..range.end.min(range.start.saturating_add(length))),
        };
        let rest = sent.filter(|sent| !sent.is_empty()).ok_or_else(|| {
            let way_out = "check HF_ENDPOINT, and that no proxy or sign-in page answers in the hub's place";
            anyhow!("the answer is not the file of {} bytes that the hub lists\n  {way_out}", file.size)
        })?;
        Ok(Stream { rest, is_whole_file, body: response.into_body().into_reader(), client: &self.client })
    }

    /// A short range of `file`, in memory.
    pub fn read(&self, file: &Entry, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut buffer = vec![0; 64 << 10];
        let mut position = range.start;
        while position < range.end {
            // A connection that breaks after it brought new bytes is no failure.
            let attempt = || {
                let start = position;
                let mut stream = self.stream(file, start..range.end)?;
                stream.rest.end = stream.rest.end.min(range.end);
                loop {
                    match stream.next(&mut buffer) {
                        Ok(Some(read)) if read.end <= position => {}
                        Ok(Some(read)) => {
                            bytes.extend(&buffer[(position - read.start) as usize..(read.end - read.start) as usize]);
                            position = read.end;
                        }
                        Err(failure) if position == start => return Err(failure),
                        Ok(None) | Err(_) => return Ok(()),
                    }
                }
            };
            self.client.retrying(attempt).map_err(|error| anyhow!("cannot download {}: {error}", file.path))?;
        }
        Ok(bytes)
    }

    fn url(&self, file: &Entry) -> Url {
        self.client.url(&format!("{}/resolve/{}/{}", self.id, self.commit, file.path))
    }

    fn head(&self, file: &Entry) -> Result<Response> {
        self.client.retrying(|| self.client.send(&self.url(file), &Request::Head))
    }

    /// Asks a file, since a mirror's record of the repository may name a commit whose files it does not hold.
    fn newest_commit(&self) -> Result<String> {
        // It is a small one if possible, since a mirror may fetch the whole file before it answers.
        let file = self.listing()?.into_iter().min_by_key(|file| file.lfs.is_some() || file.size == 0);
        let file = file.with_context(|| format!("{} has no files\n  name a repository that has", self.id))?;
        match header(&self.head(&file)?, COMMIT_HEADER).unwrap_or_default() {
            commit if is_hash(commit) => Ok(commit.into()),
            commit => bail!("{} gave {commit:?} as its commit\n  check HF_ENDPOINT", self.client.hub()),
        }
    }

    fn listing(&self) -> Result<Vec<Entry>> {
        let mut url = self.client.url(&format!("api/models/{}/tree/{}", self.id, self.commit));
        url.set_query(Some("recursive=true"));
        let mut files = Vec::new();
        for _ in 0..MAX_PAGES {
            let page = self.client.retrying(|| self.page(&url))?;
            // Paths and hashes become paths in the cache.
            let is_file = |file: &Entry| file.kind != "directory" && stays_inside(&file.path) && is_hash(file.blob());
            files.extend(page.entries.into_iter().filter(is_file));
            let Some(query) = page.next_query else { return Ok(files) };
            url.set_query(Some(&query));
        }
        bail!("{} lists more than {MAX_PAGES} pages of files\n  download the model by other means", self.client.hub())
    }

    fn page(&self, url: &Url) -> Result<Page, Failure> {
        let hub = self.client.hub();
        let response = self.client.send(url, &Request::Get)?;
        // Only the link's query is taken, since a mirror may name the hub itself.
        let link = header(&response, "link").and_then(|links| links.split(',').find(|link| link.contains("\"next\"")));
        let next_query = link.and_then(|link| Some(link.split_once('?')?.1.split_once('>')?.0.to_owned()));
        let mut body = Vec::new();
        let read = response.into_body().into_reader().take(MAX_LISTING_BYTES).read_to_end(&mut body);
        read.map_err(|error| self.client.broken(&hub, error.into()))?;
        let entries = serde_json::from_slice(&body)
            .map_err(|error| anyhow!("{hub} gave no list of files: {error}\n  check HF_ENDPOINT"))?;
        Ok(Page { entries, next_query })
    }
}

struct Page {
    entries: Vec<Entry>,
    next_query: Option<String>,
}

/// The bytes that a header such as `bytes 10-19/500` gives, if they are of a file of `size`.
fn content_range(text: &str, size: u64) -> Option<Range<u64>> {
    let (range, total) = text.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let end = last.parse::<u64>().ok().filter(|&last| last < size)? + 1;
    (total == "*" || total.parse() == Ok(size)).then_some(first.parse().ok()?..end)
}

fn stays_inside(path: &str) -> bool {
    path.split('/').all(outcore_system::is_file_name)
}

pub fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|digit| digit.is_ascii_hexdigit())
}
