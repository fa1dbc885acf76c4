//! Nothing that a user gives `run` is dropped: piped input, or a flag that the config file contradicts.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

use crate::common::*;

const FLAGS: [&str; 7] = ["--device", "cpu", "--disk", "0", "--json", "-n", "1"];
const TEMPLATE: [&str; 2] = ["--chat-template-file", "template"];

fn folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, text) in [
        ("template", "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"),
        ("question", "Sum this up:\n"),
        ("asked", r#"[{"role": "user", "content": "Sum this up:"}]"#),
        ("instructed", r#"[{"role": "system", "content": "Sum up."}]"#),
        ("ids", "1 2"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

fn run(folder: &TempDir, flags: &[&str]) -> Command {
    outcore(folder.path(), &[&["run", qwen3()][..], &FLAGS, flags].concat())
}

/// As a shell runs `script`, in which `"$@"` is the command.
fn run_in_shell(folder: &TempDir, script: &str, flags: &[&str]) -> Command {
    let mut command = outcore_under(
        &["/bin/sh", "-c", script, "sh"],
        folder.path(),
        &[&["run", qwen3()][..], &FLAGS, flags].concat(),
    );
    command.env("PATH", std::env::var_os("PATH").unwrap());
    command
}

fn tokenize(text: &str) -> Value {
    json(with_input(&mut outcore(qwen3().as_ref(), &["tokenize", qwen3()]), text))
}

#[track_caller]
fn assert_prompt(output: Output, text: &str) {
    assert_eq!(json(output)["prompt_tokens"], tokenize(text));
}

#[test]
fn piped_text_follows_any_prompt() {
    let (folder, saved) = (folder(), "\u{feff}\r\nTEXT\r\nMORE\r\n\r\n");
    for (flags, expected) in [
        (["-p", "Sum this up:"], "[user]Sum this up:\n\nTEXT\nMORE"),
        (["-p", ""], "[user]TEXT\nMORE"),
        (["-f", "question"], "[user]Sum this up:\n\nTEXT\nMORE"),
        (["--messages", "asked"], "[user]Sum this up:\n\nTEXT\nMORE"),
        (["--messages", "instructed"], "[system]Sum up.[user]TEXT\nMORE"),
    ] {
        assert_prompt(with_input(&mut run(&folder, &[flags, TEMPLATE].concat()), saved), expected);
    }
    assert_prompt(with_input(&mut run(&folder, &["--raw", "-p", "one "]), "two\n"), "one two\n");
    let both = with_input(&mut outcore(folder.path(), &["tokenize", qwen3(), "-p", "one "]), "two");
    assert_eq!(json(both), tokenize("one two"));
    let refused = with_input(&mut run(&folder, &["--tokens", "ids"]), "TEXT");
    assert!(!refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("piped text"));
}

#[test]
fn any_kind_of_standard_input_is_read_once_or_left_alone() {
    let folder = folder();
    for (script, flags, expected) in [
        (r#""$@" <question"#, ["-p", "a"], "[user]a\n\nSum this up:"),
        (r#""$@" </dev/null"#, ["-p", "a"], "[user]a"),
        (r#""$@" </dev/zero"#, ["-p", "a"], "[user]a"),
        (r#""$@" <&-"#, ["-p", "a"], "[user]a"),
        (r#"echo | "$@""#, ["-p", "a"], "[user]a"),
        (r#""$@" <question"#, ["-f", "/dev/stdin"], "[user]Sum this up:"),
        (r#"cat asked | "$@""#, ["--messages", "/dev/stdin"], "[user]Sum this up:"),
    ] {
        assert_prompt(with_input(&mut run_in_shell(&folder, script, &[flags, TEMPLATE].concat()), ""), expected);
    }
}

#[test]
fn a_pipeline_is_waited_for_however_slow_it_is() {
    let folder = folder();
    // `cat` writes nothing until the test has seen the note.
    let mut child = run_in_shell(&folder, r#"cat | "$@""#, &[["-f", "question"], TEMPLATE].concat()).spawn().unwrap();
    let mut note = String::new();
    BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut note).unwrap();
    assert!(note.contains("waiting for piped input"), "{note}");
    child.stdin.take().unwrap().write_all(b"TEXT").unwrap();
    assert_prompt(child.wait_with_output().unwrap(), "[user]Sum this up:\n\nTEXT");
}

#[test]
fn a_pipe_that_the_calling_program_leaves_open_does_not_hang_it() {
    let folder = folder();
    let mut child = run_in_shell(&folder, r#""$@"; exit"#, &[["-f", "question"], TEMPLATE].concat()).spawn().unwrap();
    let _left_open = child.stdin.take();
    let output = child.wait_with_output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("no piped input came"));
    assert_prompt(output, "[user]Sum this up:");
}

#[test]
fn a_flag_overrides_the_config_keys_that_it_conflicts_with() {
    let folder = folder();
    let configured = |config: &str, flags: &[&str]| {
        fs::write(folder.path().join("config"), config).unwrap();
        with_input(run(&folder, flags).args(["--config", "config"]), "")
    };
    assert_prompt(configured("prompt = 'a'", &[["-f", "question"], TEMPLATE].concat()), "[user]Sum this up:");
    assert_prompt(configured("messages = 'asked'", &[["-p", "a"], TEMPLATE].concat()), "[user]a");
    let flags = [["--system", "s"], ["-p", "a"], TEMPLATE].concat();
    assert_prompt(configured("raw = true", &flags), "[system]s[user]a");
    let both = configured("raw = true\nsystem = 's'", &["-p", "a"]);
    assert!(String::from_utf8_lossy(&both.stderr).contains("system is not used"));
    assert_prompt(both, "a");
}
