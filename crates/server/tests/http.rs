//! The server on loopback, with a tiny model. The tests with the official clients are in `tests/server`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::ControlFlow::Continue;
use std::sync::mpsc::{self, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use outcore::{ChatTemplate, Device, Model, Options, RequestRam, Sampling, Setup};
use outcore_server::{Settings, serve};
use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const MESSAGES: &str = "/v1/messages";
const KEY: &str = "sesame";
const MAX_TOKENS: u64 = 12;

/// It stops when it is dropped.
struct Server {
    address: SocketAddr,
    running: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

struct Response {
    status: u16,
    body: String,
}

impl Server {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let (sender, receiver) = mpsc::channel();
        let thread = thread::spawn(move || {
            let model = Model::open(&outcore_test_models::tiny("qwen3")).unwrap();
            let options = Options {
                device: Device::Cpu,
                threads: Some(1),
                parallel: 2,
                request_ram: RequestRam::Ample,
                ..Options::default()
            };
            let engine = Setup::new(&model, &options).unwrap().load(&mut |_, _| Continue(())).unwrap();
            let settings = settings(&model, options.parallel);
            serve(listener, model, engine, settings, &|| receiver.try_recv() != Err(TryRecvError::Empty)).unwrap();
        });
        Self { address, running: Some((sender, thread)) }
    }

    fn post(&self, path: &str, body: &Value) -> Response {
        self.post_with_key(KEY, path, &body.to_string())
    }

    fn post_with_key(&self, key: &str, path: &str, body: &str) -> Response {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let request = format!(
            "POST {path} HTTP/1.1\r\nHost: {}\r\nAuthorization: Bearer {key}\r\nConnection: close\r\n\
             Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            self.address,
            body.len()
        );
        stream.write_all(request.as_bytes()).unwrap();
        Response::read(BufReader::new(stream))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let (sender, thread) = self.running.take().unwrap();
        drop(sender);
        assert!(thread.join().is_ok() || thread::panicking(), "the server failed");
    }
}

fn settings(model: &Model, parallel: usize) -> Settings {
    Settings {
        name: "tiny".into(),
        template: Some(ChatTemplate::of_model(model.tokenizer().unwrap()).unwrap()),
        adapter: None,
        named_adapters: Vec::new(),
        sampling: Sampling::default(),
        seed: None,
        max_tokens: None,
        parallel,
        queue: 8,
        api_key: Some(KEY.into()),
        origins: Vec::new(),
        keep_billing_header: false,
        idle_sleep: None,
        ping: Duration::from_secs(60),
        drain: Duration::from_secs(5),
        log: |_| (),
    }
}

fn read_line(reader: &mut impl BufRead) -> String {
    let mut line = String::new();
    reader.read_line(&mut line).unwrap();
    line.trim_end().to_lowercase()
}

impl Response {
    fn read(mut reader: impl BufRead) -> Self {
        let head: Vec<String> =
            std::iter::repeat_with(|| read_line(&mut reader)).take_while(|it| !it.is_empty()).collect();
        let status = head[0].split(' ').nth(1).unwrap().parse().unwrap();
        let mut body = Vec::new();
        if head.iter().any(|line| line == "transfer-encoding: chunked") {
            while let length @ 1.. = u64::from_str_radix(&read_line(&mut reader), 16).unwrap() {
                reader.by_ref().take(length).read_to_end(&mut body).unwrap();
                assert_eq!(read_line(&mut reader), "");
            }
        } else {
            reader.read_to_end(&mut body).unwrap();
        }
        Self { status, body: String::from_utf8(body).unwrap() }
    }

    #[track_caller]
    fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    /// The data of a stream's events, but for OpenAI's last, which is no JSON.
    #[track_caller]
    fn events(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.body);
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter(|&data| data != "[DONE]").map(|data| serde_json::from_str(data).unwrap()).collect()
    }
}

/// A greedy request that both APIs take.
fn asking(question: &str, stream: bool) -> Value {
    let messages = json!([{"role": "user", "content": question}]);
    json!({"model": "tiny", "messages": messages, "max_tokens": MAX_TOKENS, "temperature": 0, "stream": stream})
}

fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

#[test]
fn a_chat_is_the_same_whole_and_streamed() {
    let server = Server::start();
    let whole = server.post(CHAT, &asking("Who set the clock?", false)).json(200);
    assert_eq!(whole["choices"][0]["finish_reason"], "length");
    assert_eq!(whole["usage"]["completion_tokens"], MAX_TOKENS);

    let streamed = server.post(CHAT, &asking("Who set the clock?", true));
    let text = joined(&streamed.events(), "/choices/0/delta/content");
    assert!(!text.is_empty() && streamed.body.ends_with("data: [DONE]\n\n"), "{}", streamed.body);
    assert_eq!(whole["choices"][0]["message"]["content"], text);
    assert_eq!(joined(&streamed.events(), "/choices/0/finish_reason"), "length");
}

#[test]
fn anthropics_messages_have_the_text_of_the_chat() {
    let server = Server::start();
    let chat = server.post(CHAT, &asking("And why?", false)).json(200);
    let text = chat["choices"][0]["message"]["content"].as_str().unwrap();
    let whole = server.post(MESSAGES, &asking("And why?", false)).json(200);
    assert_eq!(whole["content"][0]["text"], text);
    assert_eq!(whole["stop_reason"], "max_tokens");
    assert_eq!(whole["usage"]["output_tokens"], MAX_TOKENS);

    let events = server.post(MESSAGES, &asking("And why?", true)).events();
    assert_eq!(joined(&events, "/delta/text"), text);
    assert_eq!([&events[0]["type"], &events[events.len() - 1]["type"]], ["message_start", "message_stop"]);
}

#[test]
fn a_prompt_is_computed_once_and_its_answer_stays_the_same() {
    let server = Server::start();
    let request = asking(&"The ferry keeps the same time. ".repeat(10), false);
    let [first, second] = [(); 2].map(|()| server.post(CHAT, &request).json(200));
    let cached = |answer: &Value| answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    let prompt_tokens = first["usage"]["prompt_tokens"].as_u64().unwrap();
    assert!(prompt_tokens > 64 && cached(&first) == 0 && cached(&second) + 16 >= prompt_tokens, "{first} {second}");
    assert_eq!(first["choices"], second["choices"]);
}

#[test]
fn requests_that_arrive_together_get_the_answers_that_they_get_alone() {
    let questions = ["Who?", "When is the tide?", "Which train?", "How many crates of cod?"];
    let ask = |server: &Server, question| server.post(CHAT, &asking(question, false)).json(200)["choices"].take();
    let server = Server::start();
    let alone = questions.map(|question| ask(&server, question));
    let server = &Server::start();
    let together = thread::scope(|scope| {
        questions.map(|question| scope.spawn(move || ask(server, question))).map(|client| client.join().unwrap())
    });
    assert_eq!(together, alone);
}

#[test]
fn an_error_names_its_cause_in_the_form_of_its_api_and_the_server_goes_on() {
    let server = Server::start();
    let request = asking("Who?", false);
    assert!(server.post_with_key("other", CHAT, &request.to_string()).json(401)["error"]["message"].is_string());
    let cut = server.post_with_key(KEY, CHAT, "{\"messages\": [").json(400);
    assert!(cut["error"]["message"].as_str().unwrap().contains("JSON"), "{cut}");

    let long = asking(&"word ".repeat(600), false);
    assert_eq!(server.post(CHAT, &long).json(400)["error"]["code"], "context_length_exceeded");
    let refusal = server.post(MESSAGES, &long).json(400);
    assert_eq!([&refusal["type"], &refusal["error"]["type"]], ["error", "invalid_request_error"]);
    assert_eq!(server.post(CHAT, &request).status, 200);
}
