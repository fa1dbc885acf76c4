//! Usage errors, bad input, files as people save them, and clean endings.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::common::*;

/// The ids of the prompt that `args` make, where the file `input` holds `contents`.
fn prompt_ids(args: &[&str], contents: impl AsRef<[u8]>) -> Value {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("input"), contents).unwrap();
    let mut command = outcore(folder.path(), &["run", qwen3(), "--json", "-n", "1"]);
    json(with_input(command.args(args), ""))["prompt_tokens"].take()
}

fn tokenize(text: &str) -> Value {
    json(with_input(&mut outcore(TempDir::new().unwrap().path(), &["tokenize", qwen3()]), text))
}

#[test]
fn wrong_usage_exits_with_2() {
    let folder = TempDir::new().unwrap();
    for (args, cause) in [
        (&["walk"][..], "'walk'"),
        (&["run"], "<MODEL>"),
        (&["run", qwen3(), "-p", "a", "-f", "b"], "cannot be used with"),
        (&["run", qwen3(), "--raw", "--system", "a"], "cannot be used with"),
        (&["run", qwen3(), "-p", "a", "-n", "-5"], "or -1"),
        (&["run", qwen3(), "-p", "a", "--top-p", "7"], "top-p"),
        (&["plan", qwen3(), "--vram", "lots"], "--vram"),
        (&["plan", qwen3(), "--device", "cuda"], "vulkan:"),
        (&["plan", qwen3(), "--numerics", "close"], "portable"),
        (&["plan", qwen3(), "--threads", "0"], "--threads"),
        (&["bench", qwen3(), "--parallel", "0"], "--parallel"),
        (&["quantize", qwen3(), "out.gguf", "--type", "Q3"], "F16, Q8_0, Q6_K, Q4_K, Q4_0"),
    ] {
        assert_fails(&mut outcore(folder.path(), args), 2, cause);
    }
}

#[test]
fn bad_input_exits_with_1_and_names_its_cause() {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, contents: &[u8]| fs::write(folder.path().join(name), contents).unwrap();
    write("foreign.gguf", &b"<html>Not found</html>".repeat(9));
    write("latin1", b"caf\xe9");
    write("long", &b"word ".repeat(600));
    write("object.json", br#"{"role": "user", "content": "hi"}"#);
    write("nested.json", &[&br#"[{"role": "user", "content": "#[..], &b"[".repeat(100_000)].concat());
    write("words", b"1 2\nthree");
    write("large-id", b"1 70000");
    write("broken.jinja", b"{% for %}");
    File::create(folder.path().join("huge")).unwrap().set_len(1 << 32).unwrap();
    fs::create_dir(folder.path().join("models")).unwrap();
    for (args, cause) in [
        (&["run", "models/absent.gguf", "-p", "a"][..], "no file or folder models/absent.gguf\n"),
        (&["run", "models/absent", "-p", "a"], "no file or folder models/absent\n"),
        (&["run", "owner/absent", "-p", "a"], "HF_HUB_OFFLINE"),
        (&["plan", "foreign.gguf"], "foreign.gguf"),
        (&["plan", "models"], "models"),
        (&["plan", qwen3(), "--ram", "1MiB"], "--ram"),
        (&["run", qwen3()], "the prompt is empty"),
        (&["run", qwen3(), "-f", "absent"], "cannot read absent"),
        (&["run", qwen3(), "-f", "latin1"], "not UTF-8"),
        (&["run", qwen3(), "-f", "huge"], "32 MiB"),
        (&["run", qwen3(), "-f", "long"], "512"),
        (&["run", qwen3(), "--messages", "object.json"], "a JSON list"),
        (&["run", qwen3(), "--messages", "nested.json"], "recursion limit"),
        (&["run", qwen3(), "--tokens", "words"], "\"three\" on line 2"),
        (&["run", qwen3(), "--tokens", "large-id"], "70000"),
        (&["run", qwen3(), "-p", "a", "--chat-template-file", "broken.jinja"], "chat template"),
        (&["quantize", qwen3(), "absent/out.gguf", "--type", "q8_0"], "absent/out.gguf"),
    ] {
        assert_fails(&mut outcore(folder.path(), args), 1, cause);
    }
}

#[test]
fn every_way_to_give_a_prompt_gives_the_same_ids() {
    let template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let with_template = prompt_ids(&["--chat-template-file", "input", "--system", "s", "-p", "- é"], template);
    assert_eq!(with_template, tokenize("[system]s[user]- é"));

    let plain = prompt_ids(&["-p", "one\n\ntwo é"], "");
    let saved = "\u{feff}\r\none\r\n\r\ntwo é\r\n\r\n";
    let utf16: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let messages = "\u{feff}\r\n[{\"role\": \"USER\",\r\n\"content\": \"one\\n\\ntwo é\"}]\r\n\r\n";
    assert_eq!(prompt_ids(&["-f", "input"], saved), plain);
    assert_eq!(prompt_ids(&["-f", "input"], utf16), plain);
    assert_eq!(prompt_ids(&["--messages", "input"], messages), plain);
    assert_eq!(prompt_ids(&["--tokens", "input"], format!("\u{feff}{plain:#}\r\n")), plain);
    let mut piped = outcore(qwen3().as_ref(), &["run", qwen3(), "--json", "-n", "1"]);
    assert_eq!(json(with_input(&mut piped, saved))["prompt_tokens"], plain);

    assert_eq!(prompt_ids(&["--raw", "-f", "input"], "\u{feff} a\r\n"), tokenize(" a\n"));
    assert_ne!(tokenize("a\r\n"), tokenize("a\n"));
}

#[test]
fn the_environment_sets_flags_and_the_command_line_wins() {
    let plan = |args: &[&str]| {
        let mut command = outcore(qwen3().as_ref(), &["plan", qwen3()]);
        json(with_input(command.envs([("OUTCORE_JSON", "1"), ("OUTCORE_CTX_SIZE", "64")]).args(args), ""))
    };
    assert_eq!(plan(&[])["ctx_size"], 64);
    assert_eq!(plan(&["-c", "96"])["ctx_size"], 96);
}

#[test]
fn the_last_of_a_repeated_flag_wins() {
    let args = ["plan", qwen3(), "--json", "-c", "64", "--json", "--ctx-size", "96"];
    assert_eq!(json(with_input(&mut outcore(qwen3().as_ref(), &args), ""))["ctx_size"], 96);
    assert_eq!(prompt_ids(&["--raw", "-p", "one", "-p", "two"], ""), tokenize("two"));
    let args = ["run", qwen3(), "--json", "--ignore-eos", "-n", "9", "--n-predict", "2"];
    assert_eq!(json(with_input(&mut outcore(qwen3().as_ref(), &args), "hi"))["tokens"].as_array().unwrap().len(), 2);
}

#[test]
fn streamed_text_is_the_json_text() {
    let run = |more: &[&str]| {
        with_input(
            outcore(qwen3().as_ref(), &["run", qwen3(), "-n", "40", "--ignore-eos", "--seed", "7"]).args(more),
            "hi",
        )
    };
    let result = json(run(&["--json"]));
    assert_eq!(result["tokens"].as_array().unwrap().len(), 40);
    assert_eq!(result["top_logprobs"][39].as_array().unwrap().len(), 5);
    let streamed = String::from_utf8(run(&[]).stdout).unwrap();
    assert_eq!(streamed.trim_end_matches('\n'), result["text"].as_str().unwrap().trim_end_matches('\n'));
}

#[test]
fn bench_takes_the_scoreboards_flags() {
    let folder = TempDir::new().unwrap();
    let digest = |first: u32| {
        fs::write(folder.path().join("ids"), (first..first + 99).map(|id| format!("{id}\n")).collect::<String>())
            .unwrap();
        let args =
            ["bench", qwen3(), "--json", "--tokens=ids", "--vram=1GiB", "--pp=32", "--warm=2", "--tg=4", "--depth=16"];
        let mut result = json(with_input(&mut outcore(folder.path(), &args), ""));
        for rate in ["prefill_tok_s", "decode_tok_s", "limit_tok_s"] {
            assert!(result[rate].as_f64().unwrap() > 0.0, "{result}");
        }
        assert!(result["bytes_per_token"]["cpu"].as_u64().unwrap() > 0, "{result}");
        result["logits_digest"].take()
    };
    assert_eq!(digest(1), digest(1));
    assert_ne!(digest(1), digest(2));
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = with_input(outcore(qwen3().as_ref(), &["run", qwen3(), "--ignore-eos"]).stdout(writer), "hi");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !stderr.contains("error") && !stderr.contains("wrote"), "{stderr}");
}

#[test]
fn ctrl_c_ends_a_run_with_130() {
    outcore_system::Signal::CtrlC.stop_ignoring().unwrap();
    // With its output full, the run cannot finish before the signal arrives.
    let (mut reader, mut writer) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    while writer.write(&[0; 4096]).is_ok() {}
    writer.set_nonblocking(false).unwrap();
    let args = ["run", qwen3(), "-p", "hi", "--ignore-eos"];
    let mut child = outcore(qwen3().as_ref(), &args).stdout(OwnedFd::from(writer)).spawn().unwrap();
    drop(child.stdin.take());
    child.stderr.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
    reader.read_to_end(&mut Vec::new()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(130), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn quantize_says_which_type_it_fell_back_to() {
    // This model's rows are not multiples of 256.
    let (folder, model) = (TempDir::new().unwrap(), tiny("llama"));
    let output = with_input(&mut outcore(folder.path(), &["quantize", &model, "out.gguf", "--type", "q4_k"]), "");
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && notes.contains("multiple of 256, so Q5_0 was used"), "{notes}");
}

#[test]
fn quantize_replaces_a_file_only_when_forced() {
    let folder = TempDir::new().unwrap();
    let (out, command) = (folder.path().join("out.gguf"), ["quantize", qwen3(), "out.gguf", "--type", "q8_0"]);
    fs::write(&out, "earlier").unwrap();
    assert_fails(&mut outcore(folder.path(), &command), 1, "--force");
    assert_eq!(fs::read(&out).unwrap(), b"earlier");
    assert!(with_input(outcore(folder.path(), &command).arg("--force"), "").status.success());
    assert!(fs::read(&out).unwrap().starts_with(b"GGUF"));
}

#[test]
fn a_schema_holds_the_answer_and_marks_and_reasoning_stay_off_stdout() {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, contents: &str| fs::write(folder.path().join(name), contents).unwrap();
    write("schema", "\u{feff}{\"const\":\r\n [\"tide\"]}");
    write("harmony", "{# <|channel|>analysis<|message|> <|channel|>final<|message|> #}{{ messages[0].content }}");
    let run = |args: &[&str]| with_input(outcore(folder.path(), &["run", qwen3(), "-n", "80"]).args(args), "a");
    assert_eq!(json(run(&["--raw", "--json", "--json-schema-file", "schema"]))["text"], r#"["tide"]"#);

    // A random model takes the channel for its reasoning as often as that for its answer, and never leaves it.
    let mut channels = std::collections::BTreeSet::new();
    for seed in ["1", "2", "3", "4", "5", "6"] {
        let output =
            run(&["--chat-template-file", "harmony", "-j", r#"{"const": 12}"#, "--temp", "99", "--seed", seed]);
        assert!(output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("<|channel|>"));
        channels.insert(String::from_utf8(output.stdout).unwrap());
    }
    assert_eq!(Vec::from_iter(channels), ["", "12\n"]);
    assert_fails(&mut outcore(folder.path(), &["run", qwen3(), "-p", "a", "-j", r#"{"type": "text"}"#]), 1, "schema");
    assert_fails(&mut outcore(folder.path(), &["run", qwen3(), "-p", "a", "-j", "{"]), 2, "--json-schema");
}
