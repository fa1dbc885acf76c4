//! Models by name, from a stand-in for the Hugging Face hub on the loopback interface.

mod common;

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use common::*;
use serde_json::{Value, json};
use tempfile::TempDir;

const COMMIT: &str = "c0ffee";
const TOKEN: &str = "made-up-token";

/// Serves the private repository `owner/tiny`.
#[derive(Default)]
struct Repository {
    files: BTreeMap<String, Vec<u8>>,
    /// A file whose next download breaks off halfway.
    cut: Option<String>,
    /// Each file that was asked for, with the byte to start from.
    downloads: Vec<(String, usize)>,
}

impl Repository {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let address = head[0].split(' ').nth(1).unwrap();
        let range = head.iter().find_map(|line| line.strip_prefix("Range: bytes=")?.strip_suffix('-')?.parse().ok());
        let file = address.strip_prefix(&format!("/owner/tiny/resolve/{COMMIT}/"));
        let (status, body) = match (address.strip_prefix("/api/models/owner/tiny/"), file) {
            _ if !head.contains(&format!("Authorization: Bearer {TOKEN}")) => (401, Vec::new()),
            (Some("revision/main"), _) => (200, json!({"sha": COMMIT}).to_string().into()),
            (Some(_), _) => (200, self.files.iter().map(entry).collect::<Value>().to_string().into()),
            (_, Some(file)) => {
                self.downloads.push((file.into(), range.unwrap_or(0)));
                (if range.is_some() { 206 } else { 200 }, self.files[file][range.unwrap_or(0)..].to_vec())
            }
            _ => (404, Vec::new()),
        };
        let sent = self.cut.take_if(|cut| Some(cut.as_str()) == file).map_or(body.len(), |_| body.len() / 2);
        write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len()).unwrap();
        stream.write_all(&body[..sent]).unwrap();
    }
}

fn entry((path, bytes): (&String, &Vec<u8>)) -> Value {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    json!({"type": "file", "path": path, "size": bytes.len(), "oid": format!("{:x}", hasher.finish())})
}

struct Hub {
    repository: Arc<Mutex<Repository>>,
    endpoint: String,
    home: TempDir,
}

impl Hub {
    fn serving(folder: &Path, under: &str) -> Self {
        let mut repository = Repository::default();
        for file in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            repository.files.insert(format!("{under}{}", file.file_name().display()), fs::read(file.path()).unwrap());
        }
        let repository = Arc::new(Mutex::new(repository));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let served = repository.clone();
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| served.lock().unwrap().answer(stream.unwrap()))
        });
        Self { repository, endpoint, home: TempDir::new().unwrap() }
    }

    fn offline(&self, model: &str) -> Command {
        outcore(self.home.path(), &["tokenize", model, "-p", "some words"])
    }

    fn online(&self, model: &str) -> Command {
        let mut command = self.offline(model);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint).env("HF_TOKEN", TOKEN);
        command
    }

    #[track_caller]
    fn assert_loads(&self, mut command: Command) {
        assert_eq!(json(with_input(&mut command, "")), json(with_input(&mut self.offline(TINY), "")));
    }

    fn take_downloads(&self) -> Vec<(String, usize)> {
        std::mem::take(&mut self.repository.lock().unwrap().downloads)
    }
}

#[test]
fn only_the_models_files_are_fetched_and_only_once() {
    let hub = Hub::serving(TINY.as_ref(), "");
    assert_fails(hub.online("owner/tiny").env_remove("HF_TOKEN"), 1, "HF_TOKEN");
    assert_fails(&mut hub.online("owner/tinny"), 1, "no file or folder owner/tinny, and");
    assert_fails(&mut hub.online("owner/tiny:Q4_0"), 1, "no GGUF files");
    hub.assert_loads(hub.online("owner/tiny"));
    let downloads = hub.take_downloads();
    assert!(downloads.last().unwrap().0.ends_with(".safetensors"), "{downloads:?}");
    assert!(downloads.iter().all(|(file, _)| file != "expected.json"), "{downloads:?}");

    hub.assert_loads(hub.offline("owner/tiny"));
    let mut elsewhere = hub.online("owner/tiny");
    elsewhere.env("HF_HOME", "absent").env("HF_HUB_CACHE", "hub").env_remove("HF_TOKEN");
    hub.assert_loads(elsewhere);
    assert_eq!(hub.take_downloads(), []);
}

#[test]
fn shards_are_fetched_and_a_broken_download_resumes() {
    let (scratch, shards) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let mut quantize = outcore(scratch.path(), &["quantize", TINY, "whole.gguf", "--type", "Q8_0"]);
    assert!(with_input(&mut quantize, "").status.success());
    let llama = std::env::var("OUTCORE_TEST_LLAMA_BIN").expect("tools/test sets it");
    let mut split = Command::new(Path::new(&llama).join("llama-gguf-split"));
    split
        .args(["--split-max-tensors", "10"])
        .args([scratch.path().join("whole.gguf"), shards.path().join("tiny-Q8_0")]);
    assert!(split.output().unwrap().status.success());

    let hub = Hub::serving(shards.path(), "Q8_0/");
    let (last, size) = {
        let mut repository = hub.repository.lock().unwrap();
        assert!(repository.files.len() > 1);
        let (last, size) = repository.files.last_key_value().map(|(name, bytes)| (name.clone(), bytes.len())).unwrap();
        repository.cut = Some(last.clone());
        (last, size)
    };
    assert_fails(&mut hub.online("owner/tiny:Q4_K_M"), 1, "tiny-Q8_0");
    assert_fails(&mut hub.online("owner/tiny:q8_0"), 1, &format!("{last} stopped at {} of {size} bytes", size / 2));
    assert_fails(&mut hub.offline("owner/tiny:q8_0"), 1, "lacks all or part");
    hub.take_downloads();
    hub.assert_loads(hub.online("owner/tiny:q8_0"));
    assert_eq!(hub.take_downloads(), [(last, size / 2)]);
    hub.assert_loads(hub.offline("owner/tiny"));
}
