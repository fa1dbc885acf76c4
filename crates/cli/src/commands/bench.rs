//! `outcore bench`: the rates of prefill and decode.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use outcore::{Bench, BenchReport, DraftBenchRow, KernelTime, Options, Setup};
use serde_json::{Value, json};

use crate::flags::{DraftFlags, ModelArg, PlanFlags};
use crate::interrupt::Interrupt;
use crate::{input, report, terminal};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Prompt tokens, timed
    #[arg(long, value_name = "N", default_value_t = Bench::default().pp)]
    pp: usize,
    /// Steps after the prompt, not timed
    #[arg(long, value_name = "N", default_value_t = Bench::default().warm)]
    warm: usize,
    /// Steps after those, timed
    #[arg(long, value_name = "N", default_value_t = Bench::default().tg)]
    tg: usize,
    /// Positions of history to fill with seeded values first
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// Ids that each step feeds
    #[arg(long, value_name = "N", default_value = "1")]
    step_tokens: NonZeroUsize,
    /// Sequences, which start at different places in the ids
    #[arg(long, value_name = "N", default_value = "1")]
    parallel: NonZeroUsize,
    /// Give all the sequences one history and one prompt
    #[arg(long)]
    shared: bool,
    /// Have each of them read its pages for itself, to see what sharing gains
    #[arg(long, requires = "shared")]
    no_shared_reads: bool,
    /// The ids to feed [default: seeded ones]
    #[arg(long, value_name = "FILE")]
    tokens: Option<PathBuf>,
    /// Also give the GPU's time in each kernel. Timing them slows the run
    #[arg(long)]
    profile_kernels: bool,
    /// Time an answer without drafts, and then with the drafter's guesses replaced by ones that are right at each rate
    #[arg(long, value_name = "RATES", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["depth", "step_tokens", "parallel", "shared", "profile_kernels"])]
    assume_acceptance: Vec<f64>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    plan: PlanFlags,
    #[command(flatten)]
    draft: DraftFlags,
}

pub fn execute(args: Args) -> Result<()> {
    let bench = Bench {
        pp: args.pp,
        warm: args.warm,
        tg: args.tg,
        depth: args.depth,
        step_tokens: args.step_tokens.get(),
        shared: args.shared,
        shared_reads: !args.no_shared_reads,
        tokens: args.tokens.as_deref().map(input::ids).transpose()?,
        profile: args.profile_kernels,
    };
    let options = Options { parallel: args.parallel.get(), ..args.plan.options()? };
    if !args.assume_acceptance.is_empty() {
        return time_drafts(&bench, &args, options);
    }
    let mut setup = bench.setup(&args.model.open_within(&args.plan)?, &options)?;
    terminal::notices(setup.take_notices());
    let measured = bench.run(setup, &mut terminal::progress("Loading", &Interrupt::on_ctrl_c()?))?;
    terminal::notices(&measured.notices);

    let profiles = [("prefill", &measured.prefill_kernels), ("decode", &measured.decode_kernels)];
    let profiles: Vec<_> = profiles.into_iter().filter(|(_, kernels)| !kernels.is_empty()).collect();
    if args.profile_kernels && profiles.is_empty() {
        terminal::notices(["this device does not time its kernels"]);
    }
    if args.json {
        let mut object = as_json(&measured);
        for (phase, kernels) in profiles {
            let kernel = |each: &KernelTime| json!({"name": each.name, "calls": each.calls, "seconds": each.seconds});
            object[format!("{phase}_kernels")] = kernels.iter().map(kernel).collect();
        }
        terminal::print_line(object)?;
    } else {
        let tables: String = profiles.into_iter().map(|(phase, kernels)| kernel_table(phase, kernels)).collect();
        terminal::print(as_text(&measured) + &tables)?;
    }
    Ok(())
}

fn time_drafts(bench: &Bench, args: &Args, options: Options) -> Result<()> {
    let model = args.model.open_for_drafts(&args.plan, &args.draft)?;
    let options = &args.draft.added_to(&model, options)?;
    let setup = |options: &Options| Setup::new(&model, options);
    let interrupt = Interrupt::on_ctrl_c()?;
    let rows = bench.with_drafts(
        &args.assume_acceptance,
        &model,
        options,
        &setup,
        &mut terminal::progress("Loading", &interrupt),
    )?;
    rows.iter().for_each(|row| terminal::notices(&row.notices));
    let speedup = |row: &DraftBenchRow| row.decode_tok_s / rows[0].decode_tok_s;
    if args.json {
        let answer = |row: &DraftBenchRow| {
            json!({
                "assumed_acceptance": row.assumed_acceptance,
                "prefill_tok_s": row.prefill_tok_s,
                "decode_tok_s": row.decode_tok_s,
                "speedup": speedup(row),
                "speculation": report::speculation_json(row.speculation),
                "logits_digest": row.logits_digest,
            })
        };
        return Ok(terminal::print_line(json!({"answers": rows.iter().map(answer).collect::<Vec<_>>()}))?);
    }
    let line = |row: &DraftBenchRow| {
        let rate = format!("{:.1} tokens a second", row.decode_tok_s);
        match row.assumed_acceptance {
            None => format!("Without drafts: {rate}\n"),
            Some(assumed) => {
                format!("Assuming {:.0}% right: {rate}, {:.2} times as many\n", 100.0 * assumed, speedup(row))
            }
        }
    };
    Ok(terminal::print(rows.iter().map(line).collect::<String>())?)
}

fn as_json(measured: &BenchReport) -> Value {
    json!({
        "prefill_tok_s": measured.prefill_tok_s,
        "decode_tok_s": measured.decode_tok_s,
        "limit_tok_s": measured.limit_tok_s,
        "expert_hit_rate": measured.expert_hit_rate,
        "read_ahead_rate": measured.read_ahead_rate,
        "bytes_per_token": report::traffic_json(&measured.bytes_per_token),
        "logits_digest": measured.logits_digest,
        "peak_bytes": report::usage_json(&measured.peak_bytes),
        "device": measured.device,
    })
}

fn as_text(measured: &BenchReport) -> String {
    let rate = |rate: f64| format!("{rate:.1} tokens a second");
    let rows = [
        ("Device", Some(measured.device.clone())),
        ("Prefill", measured.prefill_tok_s.map(rate)),
        ("Decode", measured.decode_tok_s.map(rate)),
        ("Decode limit", Some(rate(measured.limit_tok_s))),
        ("A token reads", Some(report::traffic(&measured.bytes_per_token))),
        ("Expert hits", measured.expert_hit_rate.map(|share| format!("{:.1}%", 100.0 * share))),
        ("Read ahead", measured.read_ahead_rate.map(|share| format!("{:.1}% of experts from disk", 100.0 * share))),
        ("Peak", Some(report::usage(&measured.peak_bytes))),
        ("Logits digest", Some(measured.logits_digest.clone())),
    ];
    report::fields(rows.into_iter().filter_map(|(label, value)| Some((label, value?))))
}

/// The slowest kernel comes first.
fn kernel_table(phase: &str, kernels: &[KernelTime]) -> String {
    let mut kernels = kernels.to_vec();
    kernels.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let total: f64 = kernels.iter().map(|kernel| kernel.seconds).sum();
    let row = |KernelTime { name, calls, seconds }: &KernelTime| {
        let each = 1e6 * seconds / *calls as f64;
        let share = 100.0 * seconds / total;
        format!("{share:>5.1}% {:>10.2} {calls:>8} {each:>10.1}  {name}\n", 1e3 * seconds)
    };
    let rows: String = kernels.iter().map(row).collect();
    format!("\n share         ms    calls  µs a call  {phase}, {:.2} ms in all\n{rows}", 1e3 * total)
}
