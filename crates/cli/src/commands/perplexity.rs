//! `outcore perplexity`: how well a model predicts a text.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use outcore::{Divergence, Perplexity, PerplexityReport};
use serde_json::json;

use crate::flags::{ModelArg, PlanFlags, open_model};
use crate::interrupt::Interrupt;
use crate::{input, report, terminal};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The text. It is cut into chunks of --ctx-size, 512 by default, and the second half of each is scored
    #[arg(short, long)]
    file: PathBuf,
    /// Also give the KL divergence from this model, which runs with f16 keys and values
    #[arg(long, value_name = "MODEL")]
    base: Option<PathBuf>,
    /// The most chunks to score [default: all]
    #[arg(long, value_name = "N")]
    chunks: Option<NonZeroUsize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    plan: PlanFlags,
}

pub fn execute(args: Args) -> Result<()> {
    let text = input::text(&args.file)?.replace("\r\n", "\n");
    let model = args.model.open_within(&args.plan)?;
    let base = args.base.as_deref().map(open_model).transpose()?;
    let chunks = args.chunks.map_or(usize::MAX, usize::from);
    let job = Perplexity::new(&model, base.as_ref(), &args.plan.options()?, &text, chunks)?;
    let interrupt = Interrupt::on_ctrl_c()?;
    let bar = terminal::token_bar("Scoring");
    let PerplexityReport { tokens, perplexity, base, notices } =
        job.run(&mut terminal::progress("Loading", &interrupt), &mut |done, total| {
            terminal::advance(&bar, done, total);
            interrupt.check()
        })?;
    drop(bar);
    terminal::notices(notices);

    let mut object = json!({"tokens": tokens, "perplexity": perplexity});
    let mut rows = vec![("Scored", format!("{tokens} tokens")), ("Perplexity", format!("{perplexity:.4}"))];
    if let Some(Divergence { perplexity, kl_divergence, same_top }) = base {
        for (name, value) in [("base_perplexity", perplexity), ("kl_divergence", kl_divergence), ("same_top", same_top)]
        {
            object[name] = value.into();
        }
        rows.extend([
            ("Of the base", format!("{perplexity:.4}")),
            ("KL divergence", format!("{kl_divergence:.6}")),
            ("Same best", format!("{:.1}% of tokens", 100.0 * same_top)),
        ]);
    }
    Ok(if args.json { terminal::print_line(object) } else { terminal::print(report::fields(rows)) }?)
}
