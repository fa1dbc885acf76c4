//! The `outcore` command: flags to the engine's API, and its results to text or JSON.

mod commands;
mod config;
mod downloads;
mod editor;
mod flags;
mod history;
mod input;
mod interrupt;
mod piped;
mod report;
mod servers;
mod terminal;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser};

use commands::{bench, cache, doctor, manuals, models, perplexity, plan, quantize, run, serve, tokenize};

/// What shells report for a program that SIGINT ended.
const INTERRUPTED: u8 = 130;
const ENVIRONMENT_HELP: &str = "Each long flag can also be set in the environment, as OUTCORE_CTX_SIZE for \
    --ctx-size, or in the config file. Flags override the environment, which overrides the file.";

/// Runs language models whose weights and context are larger than GPU memory.
#[derive(Parser)]
#[command(name = "outcore", version, args_override_self = true)]
enum Command {
    /// Chat with a model, or answer one prompt
    Run(run::Args),
    /// Answer OpenAI's and Anthropic's clients over HTTP, with a chat page at /
    Serve(serve::Args),
    /// End a server, once it has finished its requests
    Stop(serve::StopArgs),
    /// Show what would go where, and the expected speed, without loading weights
    Plan(plan::Args),
    /// Measure how fast a model reads a prompt and generates
    Bench(bench::Args),
    /// Download a model into the Hugging Face cache, or bring it up to date
    Pull(models::PullArgs),
    /// Show the models in the Hugging Face cache
    List(models::ListArgs),
    /// Delete a model from the Hugging Face cache, with its cached prompts
    Rm(models::RemoveArgs),
    /// Print the ids of a text as a JSON list, adding no BOS
    Tokenize(tokenize::Args),
    /// Write a model as a GGUF file with smaller weights
    Quantize(quantize::Args),
    /// Measure how well a model predicts a text, and how far it is from another
    Perplexity(perplexity::Args),
    /// List or clear the context that is kept on disk
    Cache(cache::Args),
    /// Show the devices, check their kernels, and say what to fix
    Doctor(doctor::Args),
    #[command(flatten)]
    Wrap(commands::wrap::Command),
    /// Print a shell's script for completing commands and flags
    Completions(manuals::CompletionsArgs),
    /// Write the manual pages
    Manual(manuals::ManualArgs),
}

fn main() -> ExitCode {
    let Err(error) = outcore_system::run_main(execute).unwrap_or_else(|error| Err(error.into())) else {
        return ExitCode::SUCCESS;
    };
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        usage.exit();
    }
    // The reader has had all that it wanted.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    if matches!(error.downcast_ref(), Some(outcore::Error::Interrupted)) {
        terminal::note("interrupted");
        return ExitCode::from(INTERRUPTED);
    }
    terminal::error(&error);
    ExitCode::FAILURE
}

fn execute() -> Result<()> {
    let complete = |command: clap::Command| command.args(config::flags()).mut_args(read_environment);
    let parser = Command::command().mut_subcommands(|command| complete(command).after_help(ENVIRONMENT_HELP));
    match Command::from_arg_matches(&config::apply(parser.clone())?.try_get_matches()?)? {
        Command::Run(args) => run::execute(args),
        Command::Serve(args) => serve::serve(args),
        Command::Stop(args) => serve::stop(args),
        Command::Plan(args) => plan::execute(args),
        Command::Bench(args) => bench::execute(args),
        Command::Pull(args) => models::pull(args),
        Command::List(args) => models::list(args),
        Command::Rm(args) => models::remove(args),
        Command::Tokenize(args) => tokenize::execute(args),
        Command::Quantize(args) => quantize::execute(args),
        Command::Perplexity(args) => perplexity::execute(args),
        Command::Cache(args) => cache::execute(args),
        Command::Doctor(args) => doctor::execute(args),
        Command::Wrap(command) => command.execute(),
        Command::Completions(args) => manuals::completions(args, parser),
        Command::Manual(args) => manuals::manual(args, parser),
    }
}

fn read_environment(arg: Arg) -> Arg {
    let Some(variable) = arg.get_long().map(|long| format!("OUTCORE_{}", long.to_uppercase().replace('-', "_"))) else {
        return arg;
    };
    let arg = arg.env(variable).hide_env(true);
    if matches!(arg.get_action(), ArgAction::SetTrue) { arg.value_parser(BoolishValueParser::new()) } else { arg }
}
