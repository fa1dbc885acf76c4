//! How well a model predicts a text, and how far its predictions are from another's.

use outcore_memory::Bytes;
use outcore_ops::KvType;

use crate::error::{Error, unless_interrupted, within};
use crate::generate::logits::best;
use crate::kv::PageTables;
use crate::model::Model;
use crate::notice::Notice;
use crate::options::Options;
use crate::progress::Progress;
use crate::runner::{ModelRunner, SequenceInput};
use crate::runtime::Runtime;
use crate::setup::Setup;

/// The tokens in a chunk, unless a context is given.
const CHUNK: usize = 512;
/// The most rows of logits in a step.
const ROWS: usize = 64;

/// Scores a text as llama.cpp does: in chunks of one context, each from a fresh start, and of each the second half.
pub struct Perplexity {
    setups: Vec<Setup>,
    ids: Vec<u32>,
    bos: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct PerplexityReport {
    /// How many were scored.
    pub tokens: usize,
    pub perplexity: f64,
    pub base: Option<Divergence>,
    pub notices: Vec<Notice>,
}

#[derive(Clone, Copy, Debug)]
pub struct Divergence {
    /// The base's own.
    pub perplexity: f64,
    /// The mean Kullback-Leibler divergence from the base, in nats.
    pub kl_divergence: f64,
    /// The share of positions at which both like the same token best.
    pub same_top: f64,
}

impl Perplexity {
    /// Checks the text, and plans. A `base` runs with f16 keys and values, and each model gets half of the budgets.
    pub fn new(
        model: &Model,
        base: Option<&Model>,
        options: &Options,
        text: &str,
        chunks: usize,
    ) -> Result<Self, Error> {
        let (tokenizer, context) = (model.tokenizer()?, options.context.unwrap_or(CHUNK.min(model.context())));
        within("--ctx-size", context, 4..=outcore_memory::Demand::MAX_CONTEXT)?;
        let mut ids = tokenizer.encode_prompt(text)?;
        if ids.len() < context {
            return Err(Error::TextTooShort { tokens: ids.len(), context });
        }
        model.check_ids(&ids)?;
        let options =
            Options { context: Some(context), parallel: 1, pages: None, expected_tokens: context, ..options.clone() };
        let setups = match base {
            None => vec![Setup::make(None, model, &options, Some(ROWS))?],
            Some(base) if base.vocabulary() != model.vocabulary() || base.tokenizer()?.encode_prompt(text)? != ids => {
                return Err(Error::OtherVocabulary);
            }
            Some(base) => side_by_side(model, base, &options)?,
        };
        ids.truncate((ids.len() / context).min(chunks.max(1)) * context);
        Ok(Self { setups, ids, bos: tokenizer.encode_prompt("")?.first().copied() })
    }

    /// `loading` follows each model's load, and `scoring` the chunks.
    pub fn run(self, loading: Progress, scoring: Progress) -> Result<PerplexityReport, Error> {
        let mut models: Vec<(ModelRunner, PageTables)> = Vec::new();
        for mut setup in self.setups {
            setup.settle(loading)?;
            models.push((setup.load_runner(loading)?, PageTables::default()));
        }
        let (first, _) = &models[0];
        let context = first.plan().context;
        let vocabulary = first.model.vocabulary();
        let ubatch = models.iter().map(|(runner, _)| runner.plan().ubatch).fold(usize::MAX, usize::min);
        let half = context / 2;
        let mut sums = Sums::default();
        for (index, chunk) in self.ids.chunks(context).enumerate() {
            let ids: Vec<u32> =
                self.bos.into_iter().chain(chunk[usize::from(self.bos.is_some())..].iter().copied()).collect();
            for (runner, pages) in &mut models {
                pages.restart(&mut runner.kv.pool, runner.model.graph.state, context)?;
            }
            let mut start = 0;
            while start < context - 1 {
                unless_interrupted(scoring((index * context + start) as u64, self.ids.len() as u64))?;
                let end =
                    if start < half { half.min(start + ubatch) } else { (context - 1).min(start + ubatch.min(ROWS)) };
                let fed = &ids[start..end];
                let outputs = if start < half { 0 } else { fed.len() };
                let mut logits = Vec::new();
                for (runner, pages) in &mut models {
                    let adapter = runner.options.first_adapter();
                    logits.push(runner.step(&mut [SequenceInput::new(
                        &ids[..start],
                        fed,
                        start,
                        outputs,
                        pages,
                        adapter,
                    )])?);
                }
                for row in 0..outputs {
                    let rows: Vec<&[f32]> = logits.iter().map(|all| &all[row * vocabulary..][..vocabulary]).collect();
                    sums.add(&rows, ids[start + row + 1] as usize)
                        .ok_or(Error::NotFinite { position: start + row + 1 })?;
                }
                start = end;
            }
        }
        unless_interrupted(scoring(self.ids.len() as u64, self.ids.len() as u64))?;
        let mean = |sum: f64| sum / sums.tokens as f64;
        let [perplexity, of_base] = sums.surprise.map(|sum| libm::exp(mean(sum)));
        let base =
            Divergence { perplexity: of_base, kl_divergence: mean(sums.divergence), same_top: mean(sums.same_top) };
        let notices = models.iter_mut().flat_map(|(runner, _)| runner.take_notices()).collect();
        Ok(PerplexityReport { tokens: sums.tokens, perplexity, base: (models.len() > 1).then_some(base), notices })
    }
}

/// Plans a model and its base in one runtime, each with half of what the process leaves of the budgets.
fn side_by_side(model: &Model, base: &Model, options: &Options) -> Result<Vec<Setup>, Error> {
    let runtime = Runtime::new(options)?;
    let budgets = runtime.budgets();
    let half = |Bytes(all)| Some(Bytes(all / 2));
    let ram = half(budgets.ram.saturating_sub(runtime.reserved().ram));
    let options = Options { vram: half(budgets.vram), ram, disk: half(budgets.disk), ..options.clone() };
    let plain =
        Options { cache_type_k: KvType::F16, cache_type_v: KvType::F16, adapters: Vec::new(), ..options.clone() };
    let plan = |(model, options)| {
        Setup::make(Some(&runtime), model, options, Some(ROWS)).map_err(|error| match error {
            Error::Plan(error) => Error::HalfBudgets(error),
            error => error,
        })
    };
    [(model, &options), (base, &plain)].into_iter().map(plan).collect()
}

#[derive(Default)]
struct Sums {
    tokens: usize,
    /// The model's and the base's.
    surprise: [f64; 2],
    divergence: f64,
    same_top: f64,
}

impl Sums {
    /// Takes the model's logits, and the base's if there is one. Gives `None` unless they are finite.
    fn add(&mut self, rows: &[&[f32]], next: usize) -> Option<()> {
        let mut tops = Vec::new();
        for (row, surprise) in rows.iter().zip(&mut self.surprise) {
            let (top, highest) = best(row, 1)?[0];
            let total =
                f64::from(highest) + libm::log(row.iter().map(|logit| f64::from(libm::expf(logit - highest))).sum());
            *surprise += total - f64::from(row[next]);
            tops.push((top, total));
        }
        if let ([model, base], &[(top, total), (base_top, base_total)]) = (rows, &tops[..]) {
            let term = |(&logit, &base): (&f32, &f32)| {
                let logprob = f64::from(base) - base_total;
                f64::from(libm::expf(logprob as f32)) * (logprob - (f64::from(logit) - total))
            };
            self.divergence += model.iter().zip(*base).map(term).sum::<f64>();
            self.same_top += f64::from(top == base_top);
        }
        self.tokens += 1;
        Some(())
    }
}
