//! Models by name, from a stand-in for the Hugging Face hub on the loopback interface.

mod common;

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use common::*;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use tempfile::TempDir;

const TOKEN: &str = "made-up-token";
const FILES_A_PAGE: usize = 3;

/// Serves the private repository `owner/tiny`. As on the hub, files come by a redirect to another host: here, this
/// server by another name. As on some mirrors, only a file tells the newest commit.
#[derive(Default)]
struct Repository {
    files: BTreeMap<String, Vec<u8>>,
    /// A file whose next download breaks off halfway.
    cut: Option<String>,
    ignores_ranges: bool,
    /// Each file that was asked for, with the byte to start from.
    downloads: Vec<(String, usize)>,
}

impl Repository {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let address = head[0].split(' ').nth(1).unwrap();
        let range = head.iter().find_map(|line| line.strip_prefix("Range: bytes=")?.strip_suffix('-')?.parse().ok());
        let range = range.filter(|_| !self.ignores_ranges);
        let has_token = head.contains(&format!("Authorization: Bearer {TOKEN}"));
        let mut listing: Vec<Value> = self.files.iter().map(entry).collect();
        listing.insert(0, json!({"type": "directory", "path": "folder", "size": 0, "oid": "0"}));
        listing.insert(1, json!({"type": "file", "path": ".gitattributes", "size": 1, "oid": "1"}));
        let commit = &sha256(json!(listing).to_string().as_bytes())[..40];
        let elsewhere = format!("http://localhost:{}", stream.local_addr().unwrap().port());

        let stored = address.strip_prefix("/storage/");
        let resolved = address.strip_prefix(&format!("/owner/tiny/resolve/{commit}/"));
        let mut header = String::new();
        let (status, body) = match (stored, resolved, address.strip_prefix("/api/models/owner/tiny/")) {
            (Some(_), ..) if head.concat().contains(TOKEN) => (400, Vec::new()),
            (Some(file), ..) => {
                self.downloads.push((file.into(), range.unwrap_or(0)));
                (if range.is_some() { 206 } else { 200 }, self.files[file][range.unwrap_or(0)..].to_vec())
            }
            _ if !has_token => (401, Vec::new()),
            (_, Some(file), _) => {
                header = format!("Location: {elsewhere}/storage/{file}\r\n");
                (302, Vec::new())
            }
            _ if head[0].starts_with("HEAD /owner/tiny/resolve/main/.gitattributes ") => {
                header = format!("X-Repo-Commit: {commit}\r\n");
                (200, Vec::new())
            }
            (.., Some(tree)) if ["main", commit].iter().any(|name| tree.starts_with(&format!("tree/{name}?"))) => {
                let start = tree.split_once("cursor=").map_or(0, |(_, start)| start.parse().unwrap());
                let end = listing.len().min(start + FILES_A_PAGE);
                if end < listing.len() {
                    header = format!("Link: <{elsewhere}/?recursive=true&cursor={end}>; rel=\"next\"\r\n");
                }
                (200, json!(listing[start..end]).to_string().into())
            }
            _ => (404, Vec::new()),
        };
        let length = body.len();
        let sent = self.cut.take_if(|cut| Some(cut.as_str()) == stored).map_or(length, |_| length / 2);
        write!(stream, "HTTP/1.1 {status} X\r\n{header}Content-Length: {length}\r\nConnection: close\r\n\r\n").unwrap();
        stream.write_all(&body[..sent]).unwrap();
    }
}

fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn entry((path, bytes): (&String, &Vec<u8>)) -> Value {
    let lfs = (!path.ends_with(".json")).then(|| json!({"oid": sha256(bytes)}));
    json!({"type": "file", "path": path, "size": bytes.len(), "oid": sha256(bytes)[..40], "lfs": lfs})
}

fn filler(size: usize) -> Vec<u8> {
    size.to_string().bytes().cycle().take(size).collect()
}

struct Hub {
    repository: Arc<Mutex<Repository>>,
    endpoint: String,
    home: TempDir,
}

impl Hub {
    fn serving(folder: &Path, under: &str) -> Self {
        let files = fs::read_dir(folder).unwrap().map(Result::unwrap);
        Self::new(files.map(|file| (format!("{under}{}", file.file_name().display()), fs::read(file.path()).unwrap())))
    }

    /// Each file is its size's digits over and over, so that those of one size share a blob.
    fn with_sizes(files: &[(&str, usize)]) -> Self {
        Self::new(files.iter().map(|&(name, size)| (name.into(), filler(size))))
    }

    fn new(files: impl Iterator<Item = (String, Vec<u8>)>) -> Self {
        let repository = Arc::new(Mutex::new(Repository { files: files.collect(), ..Repository::default() }));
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
        self.command(&["tokenize", model, "-p", "some words"])
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = outcore(self.home.path(), args);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint).env("HF_TOKEN", TOKEN);
        command
    }

    #[track_caller]
    fn json(&self, args: &[&str]) -> Value {
        json(with_input(self.command(args).arg("--json"), ""))
    }

    /// Each model's name and bytes, and whether it is complete.
    fn listed(&self) -> Value {
        let models = self.json(&["list"])["models"].as_array().unwrap().clone();
        models.iter().map(|model| json!([model["name"], model["bytes"], model["complete"]])).collect()
    }

    fn change(&self, change: impl FnOnce(&mut Repository)) {
        change(&mut self.repository.lock().unwrap());
    }

    fn folder(&self) -> PathBuf {
        self.home.path().join("hub/models--owner--tiny")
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

const FIRST: &str = "Q8_0/m-Q8_0-00001-of-00002.gguf";
const SECOND: &str = "Q8_0/m-Q8_0-00002-of-00002.gguf";
const QUANTS: [(&str, usize); 5] =
    [(FIRST, 1000), (SECOND, 3000), ("m-Q4_K_M.gguf", 500), ("mmproj-Q8_0.gguf", 70), ("twin-Q4_0.gguf", 500)];

#[test]
fn quants_are_pulled_listed_and_deleted_one_by_one() {
    let hub = Hub::with_sizes(&QUANTS);
    assert_eq!(hub.json(&["list"]), json!({"models": [], "bytes": 0}));
    let pulled = hub.json(&["pull", "owner/tiny:q8_0"]);
    assert_eq!(pulled["downloaded_bytes"], 4000);
    assert_eq!(fs::read(pulled["path"].as_str().unwrap()).unwrap(), filler(1000));
    assert_eq!(hub.json(&["list"])["models"][0]["path"], pulled["path"]);
    assert_eq!(hub.json(&["pull", "owner/tiny"])["downloaded_bytes"], 500);
    assert_eq!(hub.json(&["pull", "owner/tiny:Q4_0"])["downloaded_bytes"], 0);
    assert_eq!(hub.take_downloads(), [FIRST, SECOND, "m-Q4_K_M.gguf"].map(|file| (file.into(), 0)));
    let text = String::from_utf8(with_input(&mut hub.command(&["list"]), "").stdout).unwrap();
    let names: Vec<&str> = text.lines().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(names, ["owner/tiny:Q4_0", "owner/tiny:Q4_K_M", "owner/tiny:Q8_0"]);

    assert_fails(&mut hub.command(&["rm", "owner/tiny:Q4"]), 1, "has no owner/tiny:Q4");
    assert_eq!(hub.json(&["rm", "owner/tiny:Q4_0"])["freed_bytes"], 0);
    assert_eq!(hub.json(&["rm", "owner/tiny:Q8_0"])["freed_bytes"], 4000);
    assert_eq!(hub.listed(), json!([["owner/tiny:Q4_K_M", 500, true]]));
    hub.json(&["rm", "owner/tiny:q4_k_m"]);
    assert!(!hub.folder().exists());
    assert_fails(&mut hub.command(&["rm", "owner/tiny"]), 1, "has no owner/tiny");
}

#[test]
fn a_cut_download_is_listed_as_incomplete_and_is_checked_when_it_resumes() {
    let hub = Hub::with_sizes(&QUANTS);
    let pull = || hub.command(&["pull", "owner/tiny:Q8_0"]);
    let cut = || {
        hub.change(|repository| repository.cut = Some(SECOND.into()));
        assert_fails(&mut pull(), 1, "stopped at 1500 of 3000 bytes");
        assert_eq!(hub.listed()[1], json!(["owner/tiny:Q8_0", 2500, false]));
    };
    hub.json(&["pull", "owner/tiny"]);
    cut();
    assert_fails(pull().env("HF_HUB_OFFLINE", "1"), 1, "lacks all or part");
    assert_eq!(hub.json(&["rm", "owner/tiny:Q8_0"])["freed_bytes"], 2500);

    cut();
    fs::write(hub.folder().join(format!("blobs/{}.part", sha256(&filler(3000)))), [0; 1500]).unwrap();
    assert_fails(&mut pull(), 1, "arrived damaged");
    for (ignores_ranges, rest) in [(false, 1500), (true, 3000)] {
        cut();
        hub.change(|repository| repository.ignores_ranges = ignores_ranges);
        assert_eq!(hub.json(&["pull", "owner/tiny:Q8_0"])["downloaded_bytes"], rest);
        assert_eq!(hub.listed()[1], json!(["owner/tiny:Q8_0", 4000, true]));
        assert_eq!(hub.json(&["rm", "owner/tiny:Q8_0"])["freed_bytes"], 4000);
    }
}

#[test]
fn a_quant_with_a_longer_name_stands_in_for_no_cut_download_and_no_deletion() {
    let hub = Hub::with_sizes(&[("m-UD-Q4_K_M.gguf", 700), ("m-Q4_K_M.gguf", 500)]);
    hub.json(&["pull", "owner/tiny:UD-Q4_K_M"]);
    hub.change(|repository| repository.cut = Some("m-Q4_K_M.gguf".into()));
    assert_fails(&mut hub.command(&["pull", "owner/tiny:Q4_K_M"]), 1, "stopped at");
    assert_fails(hub.command(&["pull", "owner/tiny:Q4_K_M"]).env("HF_HUB_OFFLINE", "1"), 1, "lacks all or part");
    hub.json(&["rm", "owner/tiny:Q4_K_M"]);
    assert_fails(&mut hub.command(&["rm", "owner/tiny:Q4_K_M"]), 1, "its nearest quant is UD-Q4_K_M");
    assert_eq!(hub.listed(), json!([["owner/tiny:UD-Q4_K_M", 700, true]]));
}

#[test]
fn a_newer_commit_is_pulled_and_the_other_quants_stay_usable_offline() {
    let hub = Hub::with_sizes(&QUANTS);
    let path = |model, offline| {
        let pulled = json(with_input(hub.command(&["pull", model, "--json"]).env("HF_HUB_OFFLINE", offline), ""));
        PathBuf::from(pulled["path"].as_str().unwrap())
    };
    let sharded = path("owner/tiny:Q8_0", "0");
    path("owner/tiny", "0");
    hub.change(|repository| drop(repository.files.insert("m-Q4_K_M.gguf".into(), filler(600))));
    assert_eq!(fs::read(path("owner/tiny", "1")).unwrap(), filler(500));
    assert_eq!(path("owner/tiny", "0"), path("owner/tiny", "1"));
    assert_eq!(fs::read(path("owner/tiny", "1")).unwrap(), filler(600));
    assert_eq!(path("owner/tiny:Q8_0", "1"), sharded);
    assert_eq!(hub.json(&["rm", "owner/tiny:Q4_K_M"])["freed_bytes"], 1100);
}

#[test]
fn a_folder_with_only_a_sentencepiece_model_is_pulled() {
    let files = [("config.json", 1), ("tokenizer.model", 20), ("model.safetensors", 300), ("model.onnx", 4000)];
    let hub = Hub::with_sizes(&files);
    assert_eq!(hub.json(&["pull", "owner/tiny"])["downloaded_bytes"], 321);
    assert_eq!(hub.listed(), json!([["owner/tiny", 321, true]]));
    hub.json(&["rm", "owner/tiny"]);
    assert_eq!(hub.listed(), json!([]));
}

#[test]
fn the_token_comes_from_its_file_and_is_never_shown() {
    let hub = Hub::with_sizes(&QUANTS);
    for token in ["wrong-secret", "broken\nsecret"] {
        let output = with_input(hub.command(&["pull", "owner/tiny"]).env("HF_TOKEN", token), "");
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && stderr.contains("HF_TOKEN") && !stderr.contains("secret"), "{stderr}");
    }
    fs::write(hub.home.path().join("token"), format!("{TOKEN}\r\n")).unwrap();
    assert!(with_input(hub.command(&["pull", "owner/tiny"]).env_remove("HF_TOKEN"), "").status.success());
}

#[test]
fn rm_deletes_nothing_outside_the_cache() {
    let hub = Hub::with_sizes(&QUANTS);
    for name in ["..", "owner/..", "../hub", "/owner/tiny", "m.gguf"] {
        assert_fails(&mut hub.command(&["rm", name]), 2, "not a Hugging Face name");
    }
    let pulled = PathBuf::from(hub.json(&["pull", "owner/tiny"])["path"].as_str().unwrap());
    let outside = hub.home.path().join("mine.gguf");
    fs::write(&outside, "mine").unwrap();
    for name in ["m-Q2_K.gguf", "m-Q3_K.gguf"] {
        symlink(&outside, pulled.with_file_name(name)).unwrap();
    }
    assert_eq!(hub.json(&["rm", "owner/tiny:Q2_K"])["freed_bytes"], 0);

    let (blobs, moved) = (hub.folder().join("blobs"), hub.home.path().join("moved"));
    fs::rename(&blobs, &moved).and_then(|()| symlink(&moved, &blobs)).unwrap();
    assert_fails(&mut hub.command(&["rm", "owner/tiny:Q4_K_M"]), 1, "leads out of the cache");
    hub.json(&["rm", "owner/tiny"]);
    assert!(outside.exists() && fs::read_dir(moved).unwrap().count() == 1 && !hub.folder().exists());
}
