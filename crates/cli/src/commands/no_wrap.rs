//! What answers for `outcore wrap` and its companions in a build that lacks them.

use std::env::consts::{ARCH, OS};
use std::ffi::OsString;

use anyhow::{Result, bail};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Only for Linux on x86-64: run a GPU program with more memory than the card has
    Wrap(Unread),
    /// Only for Linux on x86-64: list the programs that run under `wrap`
    Ps(Unread),
    /// Only for Linux on x86-64: free a wrapped program's VRAM
    Sleep(Unread),
    /// Only for Linux on x86-64: wake a wrapped program
    Wake(Unread),
    /// Only for Linux on x86-64: change how much VRAM a wrapped program may hold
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
        if OS == "linux" && ARCH == "x86_64" {
            bail!("this build lacks {commands}\n  build outcore with its default features");
        }
        let way_out = "for a language model, `outcore run` and `outcore serve` take --vram";
        bail!("{commands} are only for Linux on x86-64\n  {way_out}")
    }
}
