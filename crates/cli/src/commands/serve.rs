//! `outcore serve` and `outcore stop`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::builder::NonEmptyStringValueParser;
use outcore::{CacheOwner, ChatTemplate, Options, RequestRam, Setup, TextError};
use outcore_server::Settings;
use serde_json::json;

use crate::flags::{DraftFlags, ModelArg, OrUnset, PlanFlags, SamplingFlags, seconds};
use crate::interrupt::Interrupt;
use crate::{input, report, servers, terminal};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The address to listen on. 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// How many answers are made at once. They share one pool of context
    #[arg(long, value_name = "N", default_value = "4")]
    parallel: NonZeroUsize,
    /// How many more requests may wait. The next gets 429
    #[arg(long, value_name = "N", default_value_t = 128)]
    queue_size: u16,
    /// Refuse requests without this key. Other users can see flags, so prefer OUTCORE_API_KEY
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Let web pages from this origin, such as https://chat.example.org, use the server. * is all
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// The name that the model is listed under [default: its file's or its repository's]
    #[arg(long, value_name = "NAME")]
    alias: Option<String>,
    /// A LoRA adapter for the requests whose model is NAME. Give one flag for each
    #[arg(long, value_name = "NAME=PATH", value_parser = named_path)]
    adapter: Vec<(String, PathBuf)>,
    /// Go to the background once the model is ready. `outcore stop` ends it
    #[arg(long)]
    detach: bool,
    /// Give back the VRAM after this long without a request. The next one wakes the model
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    idle_sleep: Option<Duration>,
    /// How long requests may go on after a stop
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    drain_timeout: Duration,
    /// The longest that a stream stays silent
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    sse_ping_interval: Duration,
    /// Leave Claude Code's x-anthropic-billing-header line in the prompt, where it defeats the cache
    #[arg(long)]
    keep_billing_header: bool,
    /// A Jinja template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    /// The most tokens in an answer whose request sets no limit. -1 is no limit
    #[arg(short, long, value_name = "N", default_value = "-1")]
    n_predict: OrUnset<usize>,
    /// Print the URL and the process id as one JSON object
    #[arg(long)]
    json: bool,
    /// For tests: lose the device after so many steps
    #[arg(long, hide = true)]
    lose_device_after: Option<u64>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    plan: PlanFlags,
    #[command(flatten)]
    draft: DraftFlags,
}

fn named_path(text: &str) -> Result<(String, PathBuf), &'static str> {
    let parts = text.split_once('=').filter(|(name, path)| !name.is_empty() && !path.is_empty());
    parts.map(|(name, path)| (name.into(), path.into())).ok_or("give a name, = and a path")
}

pub fn serve(args: Args) -> Result<()> {
    args.sampling.check()?;
    let source = args.chat_template_file.as_deref().map(input::text).transpose()?;
    // A download shows its progress here, and not in the log.
    let model = args.model.open_for_drafts(&args.plan, &args.draft)?;
    let sampling = args.sampling.for_model(&model)?;
    if args.detach && !servers::is_detached() {
        drop(model);
        let (line, log) = servers::detach(args.port)?;
        // With port 0, only the URL has the real one. That is the line, or one of its JSON's strings.
        let port = line.split('"').find_map(|part| part.strip_prefix("http://")?.rsplit(':').next()?.parse().ok());
        let port = port.unwrap_or(args.port);
        terminal::note(format_args!("`outcore stop --port {port}` ends it, and its log is {}", log.display()));
        return Ok(terminal::print_line(line)?);
    }
    let template = match super::session::template(&model, source) {
        Err(error) if matches!(error.downcast_ref(), Some(TextError::NoTemplate)) => {
            terminal::notices([
                "this model has no chat template, so only /v1/completions works: see --chat-template-file",
            ]);
            None
        }
        template => Some::<ChatTemplate>(template?),
    };
    let host = args.host.trim_matches(['[', ']']);
    let port = args.port;
    let listener = outcore_system::listen((host, port)).map_err(|error| {
        anyhow!("cannot listen on port {port} of {host}: {error}\n  choose another --port or --host")
    })?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && args.api_key.is_none() {
        terminal::notices(["anyone who can reach this machine can use the server: see --api-key"]);
    }
    let interrupt = Interrupt::on_any_signal_until_repeated()?;
    let _record = match servers::Record::new(address, args.drain_timeout) {
        Err(error) if !args.detach => {
            terminal::notices([format!("`outcore stop` will not find this server: {error}")]);
            None
        }
        record => Some(record?),
    };

    let parallel = args.parallel.get();
    let options = Options {
        parallel,
        shared_pool: true,
        compile_ahead: true,
        request_ram: RequestRam::Ample,
        ..args.plan.options()?
    };
    let mut options = args.draft.added_to(&model, options)?;
    let adapter = options.adapters.first().map(|_| 0);
    let first = options.adapters.len();
    let (names, paths): (Vec<_>, Vec<_>) = args.adapter.into_iter().unzip();
    options.adapters.extend(paths);
    options.cache_owner = CacheOwner::server(args.api_key.as_deref());
    let engine =
        super::session::load(Setup::new(&model, &options)?.losing_device_after(args.lose_device_after), &interrupt)?;
    let settings = Settings {
        name: args.alias.unwrap_or_else(|| args.model.name()),
        template,
        adapter,
        named_adapters: names.into_iter().zip(first..).collect(),
        sampling,
        seed: args.sampling.seed(),
        max_tokens: args.n_predict.0,
        parallel,
        queue: args.queue_size.into(),
        api_key: args.api_key,
        origins: args.allow_origin,
        keep_billing_header: args.keep_billing_header,
        idle_sleep: args.idle_sleep,
        ping: args.sse_ping_interval,
        drain: args.drain_timeout,
        log: |line| terminal::note(line),
    };
    outcore_system::allow_many_connections();
    if args.detach {
        // Until now, Ctrl-C has stopped the load of a detached server too.
        outcore_system::leave_terminal();
    }
    let url = format!("http://{address}");
    terminal::print_line(if args.json { json!({"url": url, "pid": std::process::id()}).to_string() } else { url })?;
    Ok(outcore_server::serve(listener, model, engine, settings, &|| interrupt.check().is_break())?)
}

#[derive(clap::Args)]
pub struct StopArgs {
    /// The server's port, where several run
    #[arg(long)]
    port: Option<u16>,
    /// Stop all of this user's servers
    #[arg(long)]
    all: bool,
    /// Print the stopped servers as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn stop(args: StopArgs) -> Result<()> {
    let mut servers = servers::running()?;
    let ports = report::list(servers.iter().map(|server| server.address.port().to_string()));
    ensure!(!servers.is_empty(), "no server is running\n  `outcore serve MODEL --detach` starts one");
    if let Some(port) = args.port.filter(|&port| port != 0 && !args.all) {
        servers.retain(|server| server.address.port() == port);
        ensure!(!servers.is_empty(), "no server is running on port {port}\n  set --port to one of {ports}");
    } else {
        ensure!(
            args.all || servers.iter().all(|server| server.address == servers[0].address),
            "several servers are running\n  give --all, or set --port to one of {ports}"
        );
    }
    let mut stopped = Vec::new();
    for server in servers {
        let url = format!("http://{}", server.address);
        let pid = server.pid;
        let spinner = terminal::spinner("Finishing its requests");
        server.stop().map_err(|error| anyhow!("cannot stop {url}: {error}\n  end the process {pid} yourself"))?;
        drop(spinner);
        terminal::note(format_args!("stopped {url}"));
        stopped.push(json!({"url": url, "pid": pid}));
    }
    Ok(if args.json { terminal::print_line(json!({"stopped": stopped})) } else { Ok(()) }?)
}
