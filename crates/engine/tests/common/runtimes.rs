//! Two unrelated models in one runtime.

use std::ops::ControlFlow::Continue;
use std::thread;

use outcore::{Account, Bytes, Engine, Error, Model, Options, Plan, Runtime, Setup, Tier, Usage};

use super::{answer, greedy, held, load, rigged, seeded};

/// A dense model and a recurrent one with experts, under a budget that is too small for all weights of both.
pub struct Pair {
    pub runtime: Runtime,
    pub models: [Model; 2],
    pub options: Options,
    /// What each gives alone.
    pub digests: [String; 2],
}

pub fn digest(engine: &mut Engine) -> String {
    answer(engine, greedy(&seeded(5, 70), 6)).logits_digest
}

pub fn of_tier(usage: Usage, tier: Tier) -> Bytes {
    if tier == Tier::Vram { usage.vram } else { usage.ram }
}

/// Three quarters of what a plan has beyond its minimum. That is more than its spare checkpoints, which go first.
pub fn most_of_the_slack(plan: &Plan, tier: Tier) -> Bytes {
    Bytes((of_tier(plan.bytes, tier) - of_tier(plan.minimum_bytes, tier)).0 * 3 / 4)
}

impl Pair {
    pub fn new(models: [Model; 2], base: Options, tier: Tier) -> Self {
        let options = Options { context: Some(128), ubatch: Some(32), ..base };
        let digests = [0, 1].map(|index| digest(&mut load(&models[index], &options)));
        let roomy = Runtime::new(&options).unwrap();
        let setups = [0, 1].map(|index| Setup::with_runtime(&roomy, &models[index], &options).unwrap());
        let budget = Some(of_tier(roomy.reserved(), tier) - most_of_the_slack(setups[1].plan(), tier));
        let machine = match tier {
            Tier::Vram => Options { vram: budget, ..options.clone() },
            Tier::Ram => Options { ram: budget, ..options.clone() },
        };
        Self { runtime: Runtime::new(&machine).unwrap(), models, options, digests }
    }

    pub fn load(&self, index: usize) -> Result<Engine, Error> {
        rigged(Setup::with_runtime(&self.runtime, &self.models[index], &self.options)?).load(&mut |_, _| Continue(()))
    }

    /// Loads both, and has them answer at the same time.
    pub fn run_side_by_side(&self, tier: Tier) -> [Engine; 2] {
        let mut engines = [0, 1].map(|index| self.load(index).unwrap());
        assert_eq!(engines[0].plan().overflow(), Bytes::ZERO);
        assert!(engines[1].plan().overflow() > Bytes::ZERO, "{:?}", engines[1].plan().accounts);
        thread::scope(|scope| {
            for (engine, expected) in engines.iter_mut().zip(&self.digests) {
                scope.spawn(move || assert_eq!(digest(engine), *expected));
            }
        });

        let others = held(engines[1].plan(), tier, &[Account::OtherModels]);
        let first_has = of_tier(engines[0].statistics().bytes, tier);
        let process = if tier == Tier::Ram { Runtime::new(&self.options).unwrap().reserved().ram } else { Bytes::ZERO };
        assert!(first_has <= others + process, "the second plan leaves room for all that the first model has");
        let budget = of_tier(self.runtime.budgets(), tier);
        assert!(
            of_tier(engines[1].statistics().bytes, tier) <= budget && of_tier(self.runtime.reserved(), tier) <= budget
        );
        assert!(matches!(self.load(0), Err(Error::Plan(_))), "a third model has no room");
        engines
    }
}
