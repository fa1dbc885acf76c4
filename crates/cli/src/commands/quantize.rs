//! `outcore quantize`: a model as a GGUF file of one type.

use std::path::PathBuf;

use anyhow::Result;
use outcore::{BlockType, Bytes, IfExists, QUANTIZE_TYPES};

use crate::flags::{ModelArg, one_of};
use crate::interrupt::Interrupt;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The file to write. It appears only once it is whole
    #[arg(value_name = "OUT.gguf")]
    out: PathBuf,
    /// The weights' type: F16, Q8_0, Q6_K, Q4_K or Q4_0
    #[arg(long = "type", value_name = "TYPE", value_parser = |text: &str| one_of(&QUANTIZE_TYPES, text))]
    kind: BlockType,
    /// Replace OUT.gguf if it exists
    #[arg(long)]
    force: bool,
}

pub fn execute(args: Args) -> Result<()> {
    let model = args.model.open()?;
    let if_exists = if args.force { IfExists::Replace } else { IfExists::Refuse };
    let others = model.quantize_with(
        args.kind,
        &args.out,
        if_exists,
        &mut terminal::progress("Writing", &Interrupt::on_any_signal()?),
    )?;
    terminal::notices(others.into_iter().map(|(other, count)| {
        let kind = args.kind;
        let block = args.kind.block().0;
        format!("{kind} needs rows that are a multiple of {block}, so {other} was used for {count} of the matrices")
    }));
    let size = args.out.metadata().map(|file| format!(", {}", Bytes(file.len()))).unwrap_or_default();
    terminal::note(format_args!("Wrote {}{size}", args.out.display()));
    Ok(())
}
