//! `outcore cache`: the context that is kept on disk.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use indicatif::HumanDuration;
use outcore::{Bytes, CachedContext};
use serde_json::{Value, json};

use crate::flags::CacheDir;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    action: Action,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cache: CacheDir,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Show what each model has there
    List,
    /// Delete all of it. Running programs go on, and compute what they miss
    Clear,
}

pub fn execute(args: Args) -> Result<()> {
    let folder = args.cache.path().context("cannot tell where the user's cache folder is\n  set --cache-dir")?;
    let text = match (args.action, args.json) {
        (Action::Clear, true) => json!({"freed_bytes": outcore::clear_cache(&folder)?.0}).to_string(),
        (Action::Clear, false) => format!("Freed {} in {}", outcore::clear_cache(&folder)?, folder.display()),
        (Action::List, as_json) => {
            let entries = outcore::list_cache(&folder)?;
            let total: Bytes = entries.iter().map(|entry| entry.bytes).sum();
            if as_json {
                json!({"entries": entries.iter().map(entry_json).collect::<Value>(), "bytes": total.0}).to_string()
            } else {
                format!(
                    "{}{total} of context in {}",
                    entries.iter().map(entry_text).collect::<String>(),
                    folder.display()
                )
            }
        }
    };
    Ok(terminal::print_line(text)?)
}

fn entry_json(CachedContext { model, variant, tokens, bytes, last_used }: &CachedContext) -> Value {
    let last_used = last_used.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    json!({"model": model, "variant": variant, "tokens": tokens, "bytes": bytes.0, "last_used": last_used})
}

fn entry_text(CachedContext { model, variant, tokens, bytes, last_used }: &CachedContext) -> String {
    let age = HumanDuration(last_used.elapsed().unwrap_or(Duration::ZERO));
    format!("{}\n  {tokens} tokens, {bytes}, used {age} ago ({})\n", model.escape_debug(), variant.escape_debug())
}
