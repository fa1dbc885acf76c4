//! Results on stdout; notes and progress on stderr.
//!
//! A model's answer, and names and errors from its files, may have control characters. A terminal would obey those, so
//! there they are shown as escapes. A pipe or a file gets the text as it is.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::interrupt::Interrupt;

fn for_stream(stream: &impl IsTerminal, text: impl Display) -> String {
    if stream.is_terminal() { escape_controls(&text.to_string()) } else { text.to_string() }
}

/// Keeps line breaks and tabs, and drops carriage returns. The escapes are JSON's, so JSON keeps its meaning.
fn escape_controls(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\r' => {}
            '\n' | '\t' => shown.push(character),
            _ if character.is_control() => shown += &format!("\\u{:04x}", u32::from(character)),
            _ => shown.push(character),
        }
    }
    shown
}

/// Writes at once. Unlike `print!`, it gives a closed pipe as an error.
pub fn print(text: impl Display) -> io::Result<()> {
    let mut out = io::stdout().lock();
    let text = for_stream(&out, text);
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot write the result: {error}\n  check where stdout leads"))
    })
}

pub fn print_line(text: impl Display) -> io::Result<()> {
    print(format_args!("{text}\n"))
}

/// A mistake in the command line that the parser cannot see. It exits with the parser's status.
pub fn usage(message: impl Display) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{message}\n")).into()
}

pub fn note(text: impl Display) {
    // With stderr gone there is nowhere to say so, and the result may still be wanted.
    let _ = writeln!(io::stderr(), "{}", for_stream(&io::stderr(), text));
}

/// Part of a line on stderr, faint on a terminal.
pub fn aside(text: &str) {
    let [faint, usual] = if outcore_system::stderr_takes_escapes() { ["\x1b[2m", "\x1b[0m"] } else { [""; 2] };
    let _ = write!(io::stderr(), "{faint}{}{usual}", for_stream(&io::stderr(), text));
}

/// Sends an escape sequence of outcore's own, if stderr is a terminal.
pub fn control(sequence: &'static str) {
    if outcore_system::stderr_takes_escapes() {
        let _ = write!(io::stderr(), "{sequence}");
    }
}

pub fn notices(notices: impl IntoIterator<Item = impl Display>) {
    notices.into_iter().for_each(|notice| note(format_args!("note: {notice}")));
}

pub fn error(error: &anyhow::Error) {
    note(format_args!("error: {error}"));
}

/// Bars show only on a terminal, and leave nothing behind.
fn bar(label: &str, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {counts}")).expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_message(label.to_owned()).with_finish(ProgressFinish::AndClear)
}

pub fn download_bar(total: u64) -> ProgressBar {
    let bar = bar("", "{bytes} of {total_bytes}, {bytes_per_sec}, {eta} left");
    bar.set_length(total);
    bar
}

pub fn token_bar(label: &str) -> ProgressBar {
    bar(label, "{human_pos} of {human_len} tokens")
}

pub fn spinner(label: &'static str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(label).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(200));
    spinner
}

/// Moves `bar`, and takes it away when it is full.
pub fn advance(bar: &ProgressBar, done: u64, total: u64) {
    if done < total {
        if bar.is_finished() {
            bar.reset();
        }
        bar.set_length(total);
        bar.set_position(done);
    } else if !bar.is_finished() {
        bar.finish_and_clear();
    }
}

/// The engine's progress callback: it shows bytes done, and stops the work on `interrupt`.
pub fn progress(label: &str, interrupt: &Interrupt) -> impl FnMut(u64, u64) -> ControlFlow<()> {
    let bar = bar(label, "{bytes} of {total_bytes}");
    move |done, total| {
        advance(&bar, done, total);
        interrupt.check()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_and_json_keeps_its_meaning() {
        let text = "\x1b]0;title\x07\u{9b}2J\x08\x7f\r\n\t潮 👩\u{200d}🔬";
        assert_eq!(escape_controls(text), "\\u001b]0;title\\u0007\\u009b2J\\u0008\\u007f\n\t潮 👩\u{200d}🔬");
        let all = serde_json::Value::from(('\0'..'\u{100}').collect::<String>());
        let shown = escape_controls(&all.to_string());
        assert!(!shown.contains(char::is_control));
        assert_eq!(serde_json::from_str::<serde_json::Value>(&shown).unwrap(), all);
    }
}
