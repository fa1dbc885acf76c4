//! `outcore plan`: what would go where.

use std::num::NonZeroUsize;

use anyhow::Result;
use outcore::{Bytes, ContextSource, Entry, Estimate, Options, Plan, Setup, Tier, Usage};
use serde_json::{Value, json};

use crate::flags::{DraftFlags, ModelArg, PlanFlags};
use crate::{report, terminal};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Plan for this many tokens of history in use, as a run would once it had them
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// Plan for this many sequences at once, as in `serve`
    #[arg(long, value_name = "N", default_value = "1")]
    parallel: NonZeroUsize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    plan: PlanFlags,
    #[command(flatten)]
    draft: DraftFlags,
}

pub fn execute(args: Args) -> Result<()> {
    let options = Options {
        expected_tokens: args.depth,
        parallel: args.parallel.get(),
        shared_pool: true,
        ..args.plan.options()?
    };
    let model = args.model.open_for_drafts(&args.plan, &args.draft)?;
    let mut setup = Setup::new(&model, &args.draft.added_to(&model, options)?)?;
    let spinner = terminal::spinner("Measuring the machine");
    let estimate = setup.estimate()?;
    drop(spinner);
    terminal::notices(setup.take_notices());
    if args.json {
        terminal::print_line(as_json(&setup, &estimate))?;
    } else {
        terminal::print(as_text(&setup, &estimate))?;
    }
    Ok(())
}

/// The first card's plan, with the figures that are for the whole model taken over all cards.
fn whole_plan(setup: &Setup) -> Plan {
    let mut plan = setup.plan().clone();
    for card in setup.cards().iter().skip(1) {
        plan.pageable += card.pageable;
        plan.on_disk += card.on_disk;
        plan.minimum_bytes.vram = plan.minimum_bytes.vram.max(card.least);
    }
    plan
}

/// The context's length, and what decided it.
fn context(plan: &Plan) -> String {
    let source = match plan.context_source {
        ContextSource::Asked => "",
        ContextSource::Model => " (the model's own)",
        ContextSource::Budgets => " (as much of the model's as the budgets hold)",
    };
    format!("{} tokens{source}", plan.context)
}

fn as_json(setup: &Setup, estimate: &Estimate) -> Value {
    let plan = &whole_plan(setup);
    let accounts = |entries: &[Entry]| -> Value {
        let account = |&Entry { tier, account, bytes }: &Entry| json!({"tier": tier.name(), "name": account.to_string(), "bytes": bytes.0});
        entries.iter().map(account).collect()
    };
    let cards = setup.cards().into_iter().map(|card| {
        json!({
            "device": card.device,
            "bytes": card.planned.0,
            "budget_bytes": card.budget.0,
            "weight_bytes": card.weights.0,
            "accounts": accounts(&card.accounts),
        })
    });
    json!({
        "bytes": report::usage_json(&plan.bytes),
        "minimum_bytes": report::usage_json(&plan.minimum_bytes),
        "budget_bytes": report::usage_json(&plan.budgets),
        "accounts": accounts(&plan.accounts),
        "decode_tok_s": estimate.decode_tok_s,
        "limit_tok_s": estimate.limit_tok_s,
        "bottleneck": estimate.bottleneck.to_string(),
        "bytes_per_token": report::traffic_json(&estimate.traffic),
        "expert_hit_rate": estimate.expert_hit_rate,
        "weights_on_disk_bytes": plan.on_disk.0,
        "pageable_bytes": plan.pageable.0,
        "packing_saves_bytes": setup.packing_saves().0,
        "bytes_per_second": report::rates_json(&estimate.rates),
        "device": setup.device(),
        "cards": cards.collect::<Value>(),
        "ctx_size": plan.context,
        "ubatch_size": plan.ubatch,
    })
}

fn tier_as_text(tier: Tier, bytes: Bytes, budget: Bytes, accounts: &[Entry]) -> String {
    if bytes == Bytes::ZERO {
        return String::new();
    }
    let mut text = format!("\n{:<26} {:>10} of {budget}\n", tier.name().to_uppercase(), bytes.to_string());
    for entry in accounts.iter().filter(|entry| entry.tier == tier) {
        text += &format!("  {:<24} {:>10}\n", entry.account.to_string(), entry.bytes.to_string());
    }
    text
}

fn as_text(setup: &Setup, estimate: &Estimate) -> String {
    let plan = &whole_plan(setup);
    let mut text = report::fields([
        ("Device", setup.device()),
        ("Context", context(plan)),
        ("Step", format!("up to {} tokens", plan.ubatch)),
    ]);
    let cards = setup.cards();
    for card in &cards {
        if cards.len() > 1 {
            text += &format!("\n{} computes with {} of weights", card.device, card.weights);
        }
        text += &tier_as_text(Tier::Vram, card.planned, card.budget, &card.accounts);
    }
    text += &tier_as_text(Tier::Ram, plan.bytes.ram, plan.budgets.ram, &plan.accounts);
    // Rounded up, so that the printed sizes work as budgets.
    let Usage { vram, ram, disk } = plan.minimum_bytes;
    let least = Usage { vram: vram.rounded_up(), ram: ram.rounded_up(), disk: disk.rounded_up() };
    let some = |bytes: Bytes, what: &str| (bytes > Bytes::ZERO).then(|| format!("{bytes} {what}"));
    let outlook = [
        ("Pageable", some(plan.pageable, "of that RAM, which is not pinned for the GPU")),
        ("On disk", some(plan.on_disk, "of weights, read as they are needed")),
        ("Spills", some(plan.bytes.disk, "of a full context to disk")),
        ("Packing saves", some(setup.packing_saves(), "without loss")),
        ("Runs in", Some(format!("{} or more", report::usage(&least)))),
        ("Reads weights", Some(report::rates(&estimate.rates))),
        ("A token reads", Some(report::traffic(&estimate.traffic))),
        ("Expect", Some(format!("about {:.1} tokens a second", estimate.decode_tok_s))),
        ("Bottleneck", Some(estimate.bottleneck.to_string())),
    ];
    let outlook = report::fields(outlook.into_iter().filter_map(|(label, value)| Some((label, value?))));
    format!("{text}\n{outlook}")
}
