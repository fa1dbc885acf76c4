//! `outcore tokenize`: a text's ids.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use crate::flags::ModelArg;
use crate::terminal::usage;
use crate::{input, piped, terminal};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The text. Any piped input follows it
    #[arg(short, long, value_name = "TEXT", conflicts_with = "file", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file with the text, which is taken exactly as it is
    #[arg(short, long)]
    file: Option<PathBuf>,
}

pub fn execute(args: Args) -> Result<()> {
    let mut notes = Vec::new();
    let text = match (args.prompt, args.file) {
        (Some(text), _) => text + &piped::text(&[], piped::PATIENCE, &mut notes)?,
        (None, Some(file)) => input::text(&file)? + &piped::text(&[&file], piped::GLANCE, &mut notes)?,
        (None, None) if io::stdin().is_terminal() => return Err(usage("there is no text\n  give -p TEXT or -f FILE")),
        (None, None) => input::standard_input()?,
    };
    terminal::notices(notes);
    let ids = args.model.open()?.tokenizer()?.encode(&text)?;
    Ok(terminal::print_line(json!(ids))?)
}
