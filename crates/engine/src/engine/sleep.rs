//! Gives memory back to the runtime while there is nothing to do, and takes it again.

use outcore_memory::Bytes;

use super::state::Engine;
use crate::error::Error;
use crate::runner::ModelRunner;
use crate::speculative::Speculator;

impl Engine {
    /// Frees the VRAM, or on the CPU the weights, for other programs and for the runtime's other models. Sequences,
    /// prefixes and requests are kept, and so are cached pages as far as RAM has room. Only KV that is in use and has
    /// room in no other tier stays in VRAM.
    ///
    /// Whatever computes next wakes the engine, and gets the same bits.
    pub fn sleep(&mut self) -> Result<(), Error> {
        let runtime = self.runner.runtime.clone();
        let _planning = runtime.planning();
        self.runner.sleep()?;
        self.draft_runner().map_or(Ok(()), ModelRunner::sleep)
    }

    /// Takes up memory again: the VRAM that the options allow and that is free now, and at most `vram`. If that is not
    /// what it had, it plans again. If too little is free, it fails and stays asleep.
    pub fn wake(&mut self, vram: Option<Bytes>) -> Result<(), Error> {
        if !self.is_asleep() {
            return Ok(());
        }
        let runtime = self.runner.runtime.clone();
        let _planning = runtime.planning();
        // As in a load, the target has what the draft model leaves.
        let working = self.speculator.as_mut().and_then(Speculator::working_runner);
        let draft = working.map_or(Ok(()), |draft| draft.wake(vram));
        let woken = self.runner.wake(vram);
        let Some(speculator) = self.speculator.as_mut().filter(|_| draft.is_err() || woken.is_err()) else {
            return woken;
        };
        let has_made_way = speculator.make_way(self.sequences.keys().copied());
        match woken {
            Err(error) if has_made_way && !error.is_fatal() => self.runner.wake(vram),
            woken => woken,
        }
    }

    pub fn is_asleep(&self) -> bool {
        self.runner.is_asleep()
    }
}
