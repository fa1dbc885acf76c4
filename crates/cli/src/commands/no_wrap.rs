//! What answers for `outcore wrap` and its companions in a build that lacks them.

use std::env::consts::OS;
use std::ffi::OsString;

use anyhow::{Result, bail};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Only for Linux: run a GPU program with more memory than the card has
    Wrap(Unread),
    /// Only for Linux: list the programs that run under `wrap`
    Ps(Unread),
    /// Only for Linux: free a wrapped program's VRAM
    Sleep(Unread),
    /// Only for Linux: wake a wrapped program
    Wake(Unread),
    /// Only for Linux: change how much VRAM a wrapped program may hold
    Cap(Unread),
}

#[derive(clap::Args)]
pub struct Unread {
    #[arg(hide = true, allow_hyphen_values = true, trailing_var_arg = true)]
    arguments: Vec<OsString>,
}

impl Command {
    pub fn execute(self) -> Result<()> {
        let commands = "`wrap`, `ps`, `sleep`, `wake` and `cap`";
        if OS == "linux" {
            bail!("this build lacks {commands}\n  build outcore with its default features");
        }
        bail!("{commands} are only for Linux\n  for a language model, `outcore run` and `outcore serve` take --vram")
    }
}
