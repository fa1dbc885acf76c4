//! Commands that need a Vulkan driver or a terminal.

use crate::common::*;

#[test]
fn a_chat_keeps_its_turns_drops_one_too_long_and_starts_anew() {
    let python = std::env::var("OUTCORE_TEST_PYTHON").expect("tools/test sets this");
    let terminal = [&python, "-c", "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"];
    let mut chat =
        outcore_under(&terminal, qwen3().as_ref(), &["run", qwen3(), "-n", "4", "--temp", "0", "--ignore-eos"]);
    // On a dumb terminal, the line editor keeps what is typed ahead.
    chat.env("TERM", "dumb");
    let typed = format!("one\none\n{}\nthree\n/clear\none\n/exit\nunread\n\x04", "word ".repeat(600));
    let output = with_input(&mut chat, &typed);
    let screen = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && screen.contains("the message was dropped"), "{screen}");
    let turns: Vec<&str> = screen.split("\n> ").filter_map(|turn| Some(turn.split_once("\n[")?.0)).collect();
    assert!(turns.len() == 4 && turns[3] == turns[0] && turns[1] != turns[0], "{screen}");
}

#[test]
fn a_device_that_is_not_there_is_named() {
    assert_fails(&mut outcore(qwen3().as_ref(), &["plan", qwen3(), "--device", "vulkan:9"]), 1, "vulkan:9");
}

#[test]
fn doctor_works_with_a_driver_and_without() {
    let args = ["doctor", "--json", "--gpu-features", "half-conversion"];
    let found = json(with_input(&mut outcore(qwen3().as_ref(), &args), ""));
    assert_eq!(found["cpu"]["health"]["works"], true);
    assert_eq!(found["gpus"][0]["kind"], "software", "{found}");
    assert_eq!(found["gpus"][0]["health"]["works"], true, "{found}");
    assert_eq!(found["auto"], "cpu");
    assert_eq!(found["version"], env!("CARGO_PKG_VERSION"));
    assert!(found["driver_variables"].as_array().unwrap().contains(&"VK_DRIVER_FILES".into()), "{found}");
    let driver = std::env::var("VK_DRIVER_FILES").unwrap();
    assert!(!found.to_string().contains(&driver) && !found.to_string().contains("\"/"), "it has a path: {found}");

    let output = with_input(outcore(qwen3().as_ref(), &["doctor"]).env("VK_DRIVER_FILES", "absent.json"), "");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.contains("auto picks cpu") && text.contains("Vulkan driver"), "{text}");
}
