//! `outcore wrap`, and the commands for the programs that run under it.

mod launch;
mod programs;

use anyhow::Result;
use outcore_wrap::ControlRequest;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a Vulkan, CUDA or HIP program with more memory than the card has
    Wrap(launch::Args),
    /// List the programs that run under `wrap`
    Ps(programs::ListArgs),
    /// Free a wrapped program's VRAM, until its next GPU call
    Sleep(programs::ProgramArgs),
    /// Wake a wrapped program ahead of its next GPU call
    Wake(programs::ProgramArgs),
    /// Change how much VRAM a wrapped program may hold
    Cap(programs::CapArgs),
}

impl Command {
    pub fn execute(self) -> Result<()> {
        match self {
            Self::Wrap(args) => launch::execute(args),
            Self::Ps(args) => programs::list(args),
            Self::Sleep(args) => programs::request(args, ControlRequest::Sleep),
            Self::Wake(args) => programs::request(args, ControlRequest::Wake),
            Self::Cap(args) => programs::cap(args),
        }
    }
}
