//! Runs the binary as a user would.

pub mod cache;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;

/// The path of a model of `outcore-test-models`, as an argument.
pub fn tiny(name: &str) -> String {
    outcore_test_models::tiny(name).into_os_string().into_string().unwrap()
}

/// The model that most tests use. Its context is 512 tokens.
pub fn qwen3() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| tiny("qwen3"));
    &PATH
}

/// The binary in `folder`, which is also its Hugging Face home, with no settings from outside and no way to the hub.
pub fn outcore(folder: &Path, args: &[&str]) -> Command {
    outcore_under(&[], folder, args)
}

/// The same, started by `launcher`: a program and its first arguments.
pub fn outcore_under(launcher: &[&str], folder: &Path, args: &[&str]) -> Command {
    let line = [launcher, &[env!("CARGO_BIN_EXE_outcore")], args].concat();
    let mut command = Command::new(line[0]);
    command.env_clear().envs(std::env::vars().filter(|(name, _)| name.starts_with("VK_") || name == "LD_LIBRARY_PATH"));
    // Without this, the binary would find the developer's own home, with its config file and its cache.
    command.env("HOME", env!("CARGO_TARGET_TMPDIR"));
    command.current_dir(folder).env("HF_HOME", folder).env("HF_HUB_OFFLINE", "1").args(&line[1..]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn with_input(command: &mut Command, input: &str) -> Output {
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}

/// The one line of JSON that a command which succeeded has printed.
#[track_caller]
pub fn json(output: Output) -> serde_json::Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(output.stdout.iter().filter(|&&byte| byte == b'\n').count(), 1);
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Checks for `status`, no result, and an error that names `cause` and has a second line for the way out.
#[track_caller]
pub fn assert_fails(command: &mut Command, status: i32, cause: &str) {
    let output = with_input(command, "");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{command:?}: {stderr}");
    assert!(output.stdout.is_empty(), "{command:?}");
    let error = &stderr[stderr.find("error: ").unwrap_or_else(|| panic!("{command:?}: {stderr}"))..];
    assert!(error.contains(cause) && error.lines().count() > 1, "{command:?}: {stderr}");
}
