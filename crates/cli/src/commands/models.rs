//! `outcore pull`, `list` and `rm`: the models in the Hugging Face cache.

use anyhow::Result;
use outcore::Bytes;
use outcore_hub::{self as hub, CachedModel, Name, Pulled};
use serde_json::{Value, json};

use crate::flags::CacheDir;
use crate::terminal::usage;
use crate::{downloads, terminal};

#[derive(clap::Args)]
pub struct PullArgs {
    /// owner/repo, or owner/repo:Q4_K_M for one type of a repository of GGUF files
    #[arg(value_name = "MODEL")]
    name: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct RemoveArgs {
    /// owner/repo:Q4_K_M for that type alone, or owner/repo for all of the repository
    // Under the id `model`, a config file could give it.
    #[arg(value_name = "MODEL")]
    name: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cache: CacheDir,
}

fn parse(name: &str) -> Result<Name<'_>> {
    let advice = "give owner/repo or owner/repo:QUANT";
    Name::parse(name).ok_or_else(|| usage(format!("{name:?} is not a Hugging Face name\n  {advice}")))
}

pub fn pull(args: PullArgs) -> Result<()> {
    let Pulled { path, downloaded_bytes } = downloads::pull(&parse(&args.name)?)?;
    let path = path.to_string_lossy();
    if args.json {
        return Ok(terminal::print_line(json!({"path": path, "downloaded_bytes": downloaded_bytes}))?);
    }
    match downloaded_bytes {
        0 => terminal::note(format_args!("{} is in the cache already", args.name)),
        bytes => terminal::note(format_args!("Downloaded {} of {}", Bytes(bytes), args.name)),
    }
    Ok(terminal::print_line(path)?)
}

pub fn list(args: ListArgs) -> Result<()> {
    let models = hub::list()?;
    let total: u64 = models.iter().map(|model| model.bytes).sum();
    if args.json {
        let entry = |CachedModel { name, bytes, path }: &CachedModel| {
            let path = path.as_ref().map(|path| path.to_string_lossy());
            json!({"name": name, "bytes": bytes, "complete": path.is_some(), "path": path})
        };
        return Ok(terminal::print_line(
            json!({"models": models.iter().map(entry).collect::<Value>(), "bytes": total}),
        )?);
    }
    let width = models.iter().map(|model| model.name.len()).max().unwrap_or(0);
    for CachedModel { name, bytes, path } in &models {
        let name = name.escape_debug().to_string();
        let size = Bytes(*bytes).to_string();
        let state = if path.is_some() { "" } else { "  incomplete: pull it again to resume" };
        terminal::print_line(format_args!("{name:<width$}  {size:>10}{state}"))?;
    }
    terminal::note(format_args!("{} of models in {}", Bytes(total), hub::cache_folder()?.display()));
    Ok(())
}

pub fn remove(args: RemoveArgs) -> Result<()> {
    let mut context = Bytes::ZERO;
    let freed = hub::remove(&parse(&args.name)?, &mut |model| {
        if let Some(cache_dir) = args.cache.path() {
            context += outcore::forget_model(&cache_dir, model)?;
        }
        Ok(())
    })?;
    let deleted = format!("Deleted {}, which freed {}", args.name, Bytes(freed));
    let text = match args.json {
        true => json!({"freed_bytes": freed, "freed_context_bytes": context.0}).to_string(),
        false if context == Bytes::ZERO => deleted,
        false => format!("{deleted}, and {context} of its cached prompts"),
    };
    Ok(terminal::print_line(text)?)
}
