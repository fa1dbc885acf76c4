//! `outcore completions` and `outcore manual`: what a shell and `man` need to know of the flags.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap_complete::Shell;

use crate::terminal;

#[derive(clap::Args)]
pub struct CompletionsArgs {
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(clap::Args)]
pub struct ManualArgs {
    /// Where to write them, such as ~/.local/share/man/man1
    folder: PathBuf,
}

pub fn completions(args: CompletionsArgs, mut parser: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut parser, "outcore", &mut script);
    Ok(terminal::print(String::from_utf8(script)?)?)
}

pub fn manual(ManualArgs { folder }: ManualArgs, parser: clap::Command) -> Result<()> {
    let written = fs::create_dir_all(&folder).and_then(|()| clap_mangen::generate_to(parser, &folder));
    written.with_context(|| format!("cannot write to {}\n  give another folder", folder.display()))
}
