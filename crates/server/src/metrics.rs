//! What `/metrics` tells Prometheus.

use std::sync::atomic::AtomicU64;

use axum::http::StatusCode;
use outcore::{Bytes, CardUse, Statistics, Usage};
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Labels = Vec<(&'static str, String)>;

/// What the worker last saw, so that no route has to wait for a step.
#[derive(Clone)]
pub(crate) struct Snapshot {
    pub statistics: Statistics,
    pub running: Vec<Progress>,
    pub waiting: usize,
    pub asleep: bool,
}

/// Counts of one choice's tokens.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    pub prompt: usize,
    pub prefilled: usize,
    pub generated: usize,
}

impl Snapshot {
    pub fn new(statistics: Statistics) -> Self {
        Self { statistics, running: Vec::new(), waiting: 0, asleep: false }
    }
}

pub(crate) struct Metrics {
    responses: Family<Labels, Counter>,
    pub cancelled: Counter,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub queue_seconds: Histogram,
    pub first_token_seconds: Histogram,
    pub token_seconds: Histogram,
    pub request_seconds: Histogram,
    pub wake_seconds: Histogram,
}

pub(crate) struct TierBytes {
    pub name: &'static str,
    pub bytes: Bytes,
}

pub(crate) fn tiers(usage: Usage) -> [TierBytes; 3] {
    [
        TierBytes { name: "vram", bytes: usage.vram },
        TierBytes { name: "ram", bytes: usage.ram },
        TierBytes { name: "disk", bytes: usage.disk },
    ]
}

impl Metrics {
    pub fn new() -> Self {
        // The buckets go from 2 ms to 9 minutes.
        let seconds = || Histogram::new(exponential_buckets(0.002, 2.0, 19));
        Self {
            responses: Family::default(),
            cancelled: Counter::default(),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            generated_tokens: Counter::default(),
            queue_seconds: seconds(),
            first_token_seconds: seconds(),
            token_seconds: seconds(),
            request_seconds: seconds(),
            wake_seconds: seconds(),
        }
    }

    pub fn count_response(&self, status: StatusCode) {
        self.responses.get_or_create(&vec![("status", status.as_str().into())]).inc();
    }

    pub fn text(&self, snapshot: &Snapshot) -> String {
        let mut registry = Registry::with_prefix("outcore");
        let statistics = &snapshot.statistics;
        registry.register("responses", "HTTP responses", self.responses.clone());
        for (name, help, counter) in [
            ("cancelled", "Answers whose client left", &self.cancelled),
            ("prompt_tokens", "Tokens in the prompts of finished answers", &self.prompt_tokens),
            ("cached_tokens", "Those of them that were not computed again", &self.cached_tokens),
            ("generated_tokens", "Tokens in answers", &self.generated_tokens),
        ] {
            registry.register(name, help, counter.clone());
        }
        registry.register("steps", "Passes over the model", ConstCounter::new(statistics.steps));
        registry.register("computed_tokens", "Tokens that those computed", ConstCounter::new(statistics.tokens));
        for (name, help, count) in [
            ("drafted_tokens", "Drafts that steps have checked", statistics.speculation.drafted),
            ("accepted_tokens", "Those of them that were right", statistics.speculation.accepted),
            ("decode_passes", "Steps after the prompt, added up over answers", statistics.speculation.passes),
        ] {
            registry.register(name, help, ConstCounter::new(count as u64));
        }
        for (name, help, histogram) in [
            ("queue_seconds", "From a request to its first step", &self.queue_seconds),
            ("first_token_seconds", "From a request to its first token", &self.first_token_seconds),
            ("token_seconds", "Between two tokens of an answer", &self.token_seconds),
            ("request_seconds", "From a request to its last token", &self.request_seconds),
            ("wake_seconds", "To wake from sleep", &self.wake_seconds),
        ] {
            registry.register(name, help, histogram.clone());
        }

        for (name, help, value) in [
            ("running", "Answers being made", Some(snapshot.running.len() as f64)),
            ("waiting", "Answers in the queue", Some(snapshot.waiting as f64)),
            ("asleep", "1 while the model sleeps", Some(u8::from(snapshot.asleep).into())),
            ("weights_on_disk_bytes", "Weights that are read as needed", Some(statistics.weights_on_disk.0 as f64)),
            ("cache_hit_rate", "The share of prompts' tokens that were cached", self.cache_hit_rate()),
            ("expert_hit_rate", "The share of chosen experts that the fastest tier had", statistics.expert_hit_rate),
        ] {
            value.into_iter().for_each(|value| registry.register(name, help, ConstGauge::new(value)));
        }
        let by_tier = |usage| tiers(usage).map(|tier| (vec![("tier", tier.name.into())], tier.bytes.0)).to_vec();
        let accounts = statistics.accounts.iter().map(|entry| {
            (vec![("tier", entry.tier.name().into()), ("account", entry.account.to_string())], entry.bytes.0)
        });
        let pages =
            [("all", statistics.pages.total), ("free", statistics.pages.free), ("cached", statistics.pages.cached)];
        let pages = pages.map(|(state, count)| (vec![("state", state.into())], count as u64));
        let by_card = |bytes: fn(&CardUse) -> Bytes| {
            let labels =
                |index: usize, card: &CardUse| vec![("card", index.to_string()), ("device", card.device.clone())];
            statistics.cards.iter().enumerate().map(|(index, card)| (labels(index, card), bytes(card).0)).collect()
        };
        for (name, help, values) in [
            ("card_bytes", "The VRAM that each card holds", by_card(|card| card.allocated)),
            ("card_budget_bytes", "The VRAM that each card may hold", by_card(|card| card.budget)),
            ("bytes", "What each tier holds", by_tier(statistics.bytes)),
            ("budget_bytes", "What each tier may hold", by_tier(statistics.budgets)),
            ("account_bytes", "What memory is for", accounts.collect()),
            ("pages", "Pages of context, of 16 positions each", pages.to_vec()),
        ] {
            let family = Family::<Labels, Gauge<u64, AtomicU64>>::default();
            values.iter().for_each(|(labels, value)| _ = family.get_or_create(labels).set(*value));
            registry.register(name, help, family);
        }
        let experts = Family::<Labels, Counter>::default();
        by_tier(statistics.expert_bytes)
            .iter()
            .for_each(|(labels, bytes)| _ = experts.get_or_create(labels).inc_by(*bytes));
        registry.register("expert_bytes", "Chosen experts, by where they were found", experts);

        let mut out = String::new();
        text::encode(&mut out, &registry).expect("a string takes all that is written");
        out
    }

    pub fn cache_hit_rate(&self) -> Option<f64> {
        Some(self.prompt_tokens.get()).filter(|&all| all > 0).map(|all| self.cached_tokens.get() as f64 / all as f64)
    }
}
