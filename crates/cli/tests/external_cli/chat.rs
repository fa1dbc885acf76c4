//! The chat, through a pseudo-terminal. Each test waits for what the screen shows, and never for a time.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use tempfile::TempDir;

use crate::common::*;

const UP: &str = "\x1b[A";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const BRACKETS_ON: &str = "\x1b[?2004h";
const BRACKETS_OFF: &str = "\x1b[?2004l";
/// The editor draws this when it is ready for a message.
const EMPTY_PROMPT: &str = "> \r\x1b[2C";
const HISTORY: &str = "outcore/chat/history.jsonl";
const SHORT_ANSWERS: &str = "-n 4 --temp 0";
/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(180);

fn run(launcher: &[&str], state: &Path, flags: &str) -> Command {
    let mut command = outcore_under(launcher, qwen3().as_ref(), &["run", qwen3(), "--ignore-eos"]);
    command.args("--device cpu --threads 1 --disk 0".split(' ')).args(flags.split(' '));
    command.env("XDG_STATE_HOME", state).env("TERM", "xterm");
    command
}

fn run_in_terminal(state: &Path, flags: &str) -> Command {
    let python = std::env::var("OUTCORE_TEST_PYTHON").expect("tools/test sets this");
    let script = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))";
    run(&[&python, "-c", script], state, flags)
}

fn paste(text: &str) -> String {
    format!("\x1b[200~{}\x1b[201~", text.replace('\n', "\r"))
}

fn saved(state: &Path) -> Vec<String> {
    fs::read_to_string(state.join(HISTORY)).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

struct Terminal {
    process: Child,
    output: Receiver<Vec<u8>>,
    unread: Vec<u8>,
}

impl Terminal {
    fn start(state: &Path, flags: &str) -> Self {
        let mut process = run_in_terminal(state, flags).spawn().unwrap();
        let mut screen = process.stdout.take().unwrap();
        let (sender, output) = mpsc::channel();
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = screen.read(&mut bytes) {
                sender.send(bytes[..count].to_vec()).ok();
            }
        });
        Self { process, output, unread: Vec::new() }
    }

    fn at_prompt(state: &Path, flags: &str) -> Self {
        let mut terminal = Self::start(state, flags);
        terminal.read_to(EMPTY_PROMPT);
        terminal
    }

    fn press(&mut self, keys: &str) {
        self.process.stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
    }

    /// The output from the last call's end to the end of `mark`.
    #[track_caller]
    fn read_to(&mut self, mark: &str) -> String {
        loop {
            if let Some(start) = self.unread.windows(mark.len()).position(|bytes| bytes == mark.as_bytes()) {
                return String::from_utf8_lossy(self.unread.drain(..start + mark.len()).as_slice()).into_owned();
            }
            match self.output.recv_timeout(PATIENCE) {
                Ok(bytes) => self.unread.extend(bytes),
                Err(error) => panic!("no {mark:?} in {:?}: {error}", String::from_utf8_lossy(&self.unread)),
            }
        }
    }

    /// Presses `keys` and Enter, and gives the output up to the next prompt.
    #[track_caller]
    fn enter(&mut self, keys: &str) -> String {
        self.press(&format!("{keys}\r"));
        self.read_to(BRACKETS_OFF) + &self.read_to(EMPTY_PROMPT)
    }

    /// Ends the chat with `keys`, which must leave the terminal without bracketed paste.
    #[track_caller]
    fn end(mut self, keys: &str) {
        self.press(keys);
        let rest: Vec<u8> = std::iter::from_fn(|| self.output.recv_timeout(PATIENCE).ok()).flatten().collect();
        assert!(rest.ends_with(BRACKETS_OFF.as_bytes()), "{:?}", String::from_utf8_lossy(&rest));
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

#[test]
fn a_chat_keeps_its_turns_drops_one_too_long_and_starts_anew() {
    let state = TempDir::new().unwrap();
    let typed = format!("one\none\n{}\nthree\n/clear\none\n/exit\nunread\n\x04", "word ".repeat(600));
    let output = with_input(run_in_terminal(state.path(), SHORT_ANSWERS).env("TERM", "dumb"), &typed);
    let screen = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && screen.contains("the message was dropped"), "{screen}");
    assert!(!screen.contains(BRACKETS_ON), "{screen}");
    let turns: Vec<&str> = screen.split("\n> ").filter_map(|turn| Some(turn.split_once("\n[")?.0)).collect();
    assert!(turns.len() == 4 && turns[3] == turns[0] && turns[1] != turns[0], "{screen}");
}

#[test]
fn a_paste_is_one_message_with_progress_and_rates_and_comes_back_after_a_restart() {
    let state = TempDir::new().unwrap();
    let text = "one two\n\n/exit\n\tthree 潮汐 🌊";
    let once = json(with_input(run(&[], state.path(), SHORT_ANSWERS).args(["--json", "-p", text]), ""));
    assert!(!state.path().join(HISTORY).exists());
    let tokens = once["prompt_tokens"].as_array().unwrap().len();

    let mut chat = Terminal::at_prompt(state.path(), &format!("{SHORT_ANSWERS} --ubatch-size 16"));
    let screen = chat.enter(&paste(text));
    let progress = format!(" 16 of {tokens} tokens");
    for shown in ["Reading the prompt", &progress, &format!("[read {tokens} tokens at "), "wrote 4 at "] {
        assert!(screen.contains(shown), "no {shown:?} in {screen:?}");
    }
    chat.end("/exit\r");
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    let file = state.path().join(HISTORY);
    assert_eq!([mode(file.parent().unwrap()), mode(&file)], [0o700, 0o600]);

    let mut chat = Terminal::at_prompt(state.path(), SHORT_ANSWERS);
    chat.press(UP);
    // After a tab of 8 columns come 7 narrow characters and 3 wide ones.
    chat.read_to("🌊\r\x1b[21C");
    chat.enter("\x7f\x7f\x7f!");
    chat.end(CTRL_D);
    assert_eq!(saved(state.path()), [text, "one two\n\n/exit\n\tthree 潮!"]);
}

#[test]
fn what_is_typed_or_pasted_ahead_of_the_prompt_is_kept() {
    let state = TempDir::new().unwrap();
    let mut chat = Terminal::at_prompt(state.path(), SHORT_ANSWERS);
    let screen = chat.enter(&format!("one\r{}", paste("two\nthree")));
    let before_answer_ends = screen.split_once("wrote 4").unwrap().0;
    assert!(before_answer_ends.rfind(BRACKETS_ON) > before_answer_ends.rfind(BRACKETS_OFF), "{screen:?}");
    chat.read_to("wrote 4");
    chat.read_to(EMPTY_PROMPT);
    chat.end(CTRL_D);
    assert_eq!(saved(state.path()), ["one", "two\nthree"]);
}

#[test]
fn two_chats_at_once_share_the_file_and_one_with_no_history_leaves_it_alone() {
    let state = TempDir::new().unwrap();
    let mut chats = [(); 2].map(|()| Terminal::at_prompt(state.path(), SHORT_ANSWERS));
    for (chat, message) in [(0, "one"), (1, "two"), (0, "/clear"), (0, "three")] {
        chats[chat].enter(message);
    }
    let mut private = Terminal::at_prompt(state.path(), &format!("{SHORT_ANSWERS} --no-history"));
    assert!(!private.enter(&format!("{UP}secret")).contains("three"));
    assert!(private.enter(UP).contains("> secret"));
    assert_eq!(saved(state.path()), ["one", "two", "three"]);
}

#[test]
fn a_folder_that_cannot_be_written_costs_one_note() {
    // These stop root too, as permissions would not. One fails at the start, and the other at the first message.
    for file_in_the_way in ["outcore", "outcore/chat/history.new/file"] {
        let state = TempDir::new().unwrap();
        let file = state.path().join(file_in_the_way);
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(&file, "")).unwrap();
        let mut chat = Terminal::start(state.path(), SHORT_ANSWERS);
        let screen = chat.read_to(EMPTY_PROMPT) + &chat.enter("one") + &chat.enter(&format!("{UP} two"));
        assert_eq!(screen.matches("history is not saved").count(), 1, "{screen:?}");
        assert!(screen.matches("wrote 4").count() == 2 && screen.contains("> one"), "{screen:?}");
        chat.end(CTRL_D);
    }
}

#[test]
fn ctrl_c_discards_a_line_and_stops_an_answer() {
    outcore_system::Signal::CtrlC.stop_ignoring().unwrap();
    let state = TempDir::new().unwrap();
    let mut chat = Terminal::at_prompt(state.path(), "--ctx-size 100000 --temp 0 --ubatch-size 16");
    chat.press(&format!("unsent{CTRL_C}"));
    chat.read_to(EMPTY_PROMPT);
    chat.press("one two three one two three one two three one two three\r");
    chat.read_to("Reading the prompt");
    chat.press(CTRL_C);
    assert!(!chat.read_to(EMPTY_PROMPT).contains("[read "));
    chat.end(CTRL_D);
    assert_eq!(saved(state.path()), ["one two three one two three one two three one two three"]);
}

#[test]
fn a_models_control_characters_reach_a_pipe_and_not_a_terminal() {
    let state = TempDir::new().unwrap();
    let flags = "-n 400 --temp 100 --top-k 0 --top-p 1 --min-p 0 --seed 1 --draft off";
    let piped = with_input(&mut run(&[], state.path(), flags), "one").stdout;
    let escapes = piped.iter().filter(|&&byte| byte == 0x1b).count();
    assert!(escapes > 0, "this seed's answer has no escape");

    let screen = Terminal::at_prompt(state.path(), flags).enter("one");
    assert_eq!(screen.matches("\\u001b").count(), escapes, "{screen:?}");
    let answer = &screen[screen.find("\\u00").unwrap()..screen.rfind("\\u00").unwrap()];
    assert!(!answer.replace("\r\n", "").contains(|it: char| it.is_control() && it != '\t'), "{answer:?}");
}
