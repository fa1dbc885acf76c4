//! Steps in slices, or in the background, for a program with a frame loop.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use outcore_ops::Error::NoThread;

use super::state::Engine;
use crate::error::{Error, within};
use crate::generate::Event;
use crate::runner::LayerPermits;
use crate::sequence::SequenceId;

type Outcome = Result<Vec<(SequenceId, Event)>, Error>;

/// Owns an [`Engine`], and takes each of its steps a few layers at a time on a thread. That changes no bit.
///
/// ```
/// # let path = outcore_test_models::tiny("llama");
/// use outcore::{Model, Options, Request, Setup, StepState, Stepper};
///
/// let model = Model::open(path.as_ref())?;
/// let mut engine = Setup::new(&model, &Options::default())?.load(&mut |_, _| std::ops::ControlFlow::Continue(()))?;
/// let id = engine.sequence()?;
/// engine.submit(id, Request { max_tokens: Some(1), ..Request::new(vec![5, 6, 7]) })?;
///
/// let (mut stepper, mut frames) = (Stepper::new(engine), 1);
/// while !matches!(stepper.run(1)?, StepState::Done(_)) {
///     frames += 1; // draw one here
/// }
/// assert!(frames > 2 && stepper.engine()?.finish(id)?.tokens.len() == 1);
/// # Ok::<_, outcore::Error>(())
/// ```
pub struct Stepper {
    /// It is locked while a step is under way.
    engine: Arc<Mutex<Engine>>,
    step: Option<(Arc<LayerPermits>, JoinHandle<Outcome>)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StepState {
    /// It has layers left of those that it was given.
    Working,
    /// It waits for more.
    Paused,
    /// With what [`Engine::step`] returns.
    Done(Vec<(SequenceId, Event)>),
}

impl Stepper {
    /// As many layers as a step has.
    pub const ALL: usize = usize::MAX;

    pub fn new(engine: Engine) -> Self {
        Self { engine: Arc::new(Mutex::new(engine)), step: None }
    }

    /// Fails with [`Error::Busy`] from a step's start until a call has returned it as done.
    pub fn engine(&mut self) -> Result<&mut Engine, Error> {
        let engine = Arc::get_mut(&mut self.engine).filter(|_| self.step.is_none()).ok_or(Error::Busy)?;
        Ok(engine.get_mut().expect("an earlier step panicked"))
    }

    /// Lets the step under way, or else a new one, run so many more layers. It returns at once.
    ///
    /// What comes before a step's first layer counts as one, and so does each layer of a drafter.
    pub fn submit(&mut self, layers: usize) -> Result<(), Error> {
        within("the layers of a slice", layers, 1..=Self::ALL)?;
        if let Some((permits, _)) = &self.step {
            permits.allow(layers);
            return Ok(());
        }
        let permits = Arc::new(LayerPermits::new(layers));
        let engine = self.engine.clone();
        let own = permits.clone();
        let work = move || {
            let step =
                || engine.lock().expect("an earlier step panicked").step_with((layers < Self::ALL).then_some(&own));
            let result = catch_unwind(AssertUnwindSafe(step));
            own.end();
            result.unwrap_or_else(|panic| resume_unwind(panic))
        };
        let thread = thread::Builder::new().name("outcore step".into()).spawn(work).map_err(NoThread)?;
        self.step = Some((permits, thread));
        Ok(())
    }

    /// Says how far the step is, without waiting. If there is none, that is one with no events.
    pub fn poll(&mut self) -> Result<StepState, Error> {
        match self.step.as_ref().map(|(permits, _)| permits.now()) {
            Some(now) if !now.step_has_ended && now.layers == 0 => Ok(StepState::Paused),
            Some(now) if !now.step_has_ended => Ok(StepState::Working),
            _ => {
                let join = |(_, thread): (_, JoinHandle<_>)| thread.join().unwrap_or_else(|panic| resume_unwind(panic));
                self.step.take().map_or(Ok(Vec::new()), join).map(StepState::Done)
            }
        }
    }

    /// As [`Self::submit`], but it waits until those layers have run.
    pub fn run(&mut self, layers: usize) -> Result<StepState, Error> {
        if layers == Self::ALL && self.step.is_none() {
            return self.engine()?.step().map(StepState::Done);
        }
        self.submit(layers)?;
        self.step.iter().for_each(|(permits, _)| permits.wait_until_still());
        self.poll()
    }
}

impl Drop for Stepper {
    fn drop(&mut self) {
        if let Some((permits, thread)) = self.step.take() {
            permits.allow(Self::ALL);
            drop(thread.join());
        }
    }
}
