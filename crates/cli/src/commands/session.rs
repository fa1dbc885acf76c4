//! A loaded model with one sequence, whose answers stream to the terminal.

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::Result;
use outcore::{Engine, Event, Generation, Request, SequenceId, Setup, Stop};

use crate::interrupt::Interrupt;
use crate::terminal;

pub struct Session {
    pub engine: Engine,
    sequence: SequenceId,
    interrupt: Interrupt,
}

/// Whether an answer is printed as it comes.
#[derive(Clone, Copy, PartialEq)]
pub enum Echo {
    On,
    Off,
}

impl Session {
    pub fn load(mut setup: Setup) -> Result<Self> {
        let interrupt = Interrupt::on_ctrl_c()?;
        terminal::notices(setup.take_notices());
        terminal::note(format_args!("{}, with a context of {} tokens", setup.device(), setup.plan().context));
        let mut engine = setup.load(&mut terminal::progress("Loading", &interrupt))?;
        terminal::notices(engine.take_notices());
        let sequence = engine.sequence()?;
        engine.set_adapter(sequence, (engine.adapters() > 0).then_some(0))?;
        Ok(Self { sequence, engine, interrupt })
    }

    /// Ctrl-C stops the answer, which is then returned as far as it got.
    pub fn answer(&mut self, request: Request, echo: Echo) -> Result<Generation> {
        self.interrupt.clear();
        let prompt_tokens = request.prompt.len();
        let bar = terminal::token_bar("Reading the prompt");
        let (mut printed, mut within_line) = (Ok(()), false);
        let generation = self.engine.generate(self.sequence, request, &mut |event| {
            match event {
                Event::Prefill { done, total } => terminal::advance(&bar, done as u64, total as u64),
                Event::Token { text, .. } if echo == Echo::On && !text.is_empty() => {
                    within_line = !text.ends_with('\n');
                    printed = terminal::print(text);
                }
                Event::Token { .. } => {}
            }
            if printed.is_ok() { self.interrupt.check() } else { ControlFlow::Break(()) }
        });
        drop(bar);
        printed?;
        if within_line {
            terminal::print("\n")?;
        }
        terminal::notices(self.engine.take_notices());
        let generation = generation?;
        if generation.stop == Stop::ContextFull {
            let context = self.engine.plan().context;
            terminal::notices([format!("the answer stopped because the context of {context} tokens is full")]);
        }
        if generation.stop != Stop::Cancelled {
            terminal::note(speeds(prompt_tokens, &generation));
        }
        Ok(generation)
    }
}

fn speeds(prompt_tokens: usize, generation: &Generation) -> String {
    let rate = |tokens: usize, time: Duration| match tokens {
        0 => String::new(),
        _ => format!(" at {:.1} a second", tokens as f64 / time.as_secs_f64()),
    };
    let read = prompt_tokens - generation.cached_tokens;
    let written = generation.tokens.len();
    // The first token comes from the prompt's last step.
    let writing = rate(written.saturating_sub(1), generation.decode_time);
    let reused = if read < prompt_tokens { format!("reused {}, ", generation.cached_tokens) } else { String::new() };
    format!("[{reused}read {read} tokens{}, wrote {written}{writing}]", rate(read, generation.prefill_time))
}
