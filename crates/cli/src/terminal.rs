//! Results on stdout; notes and progress on stderr.

use std::fmt::Display;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::interrupt::Interrupt;

/// Writes at once. Unlike `print!`, it gives a closed pipe as an error.
pub fn print(text: impl Display) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.to_string().as_bytes()).and_then(|()| out.flush()).map_err(|error| {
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
    let _ = writeln!(io::stderr(), "{text}");
}

/// Part of a line on stderr, faint on a terminal.
pub fn aside(text: &str) {
    let [faint, usual] = if outcore_system::stderr_takes_escapes() { ["\x1b[2m", "\x1b[0m"] } else { [""; 2] };
    let _ = write!(io::stderr(), "{faint}{text}{usual}");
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
