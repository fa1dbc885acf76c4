//! A loaded model with one sequence, whose answers stream to the terminal.

use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::Result;
use outcore::{ChatTemplate, Engine, Event, Generation, Model, Piece, Prompt, Request, SequenceId, Setup, Stop};

use crate::interrupt::Interrupt;
use crate::terminal;

pub struct Session {
    pub engine: Engine,
    sequence: SequenceId,
    pub interrupt: Interrupt,
}

/// Whether an answer is printed as it comes.
#[derive(Clone, Copy, PartialEq)]
pub enum Echo {
    On,
    Off,
}

/// A reply's text without its marks, and how it was made.
pub struct Reply {
    pub text: String,
    pub reasoning: String,
    pub generation: Generation,
}

/// Adds up a reply's pieces. It prints text as the result, and reasoning beside the notes.
struct Transcript {
    echo: Echo,
    text: String,
    reasoning: String,
}

impl Transcript {
    fn add(&mut self, pieces: Vec<Piece>) -> io::Result<()> {
        for piece in pieces {
            match piece {
                Piece::Reasoning(text) => {
                    self.reasoning += &text;
                    if self.echo == Echo::On {
                        terminal::aside(&text);
                    }
                }
                Piece::Text(text) => {
                    let first = self.text.is_empty();
                    self.text += &text;
                    if self.echo == Echo::On {
                        if first && !self.reasoning.is_empty() {
                            terminal::aside("\n\n");
                        }
                        terminal::print(text)?;
                    }
                }
                Piece::Call(_) | Piece::Arguments(_) | Piece::Stop(_) => {}
            }
        }
        Ok(())
    }

    fn end_line(&self) -> io::Result<()> {
        match (self.echo, self.text.chars().last()) {
            (Echo::On, None) if !self.reasoning.is_empty() => terminal::aside("\n"),
            (Echo::On, Some(last)) if last != '\n' => terminal::print("\n")?,
            _ => {}
        }
        Ok(())
    }
}

pub fn load(mut setup: Setup, interrupt: &Interrupt) -> Result<Engine> {
    terminal::notices(setup.take_notices());
    terminal::note(format_args!("{}, with a context of {} tokens", setup.device(), setup.plan().context));
    let mut engine = setup.load(&mut terminal::progress("Loading", interrupt))?;
    terminal::notices(engine.take_notices());
    Ok(engine)
}

/// From a `source`, or else the model's own.
pub fn template(model: &Model, source: Option<String>) -> Result<ChatTemplate> {
    let tokenizer = model.tokenizer()?;
    Ok(source.map_or_else(|| ChatTemplate::of_model(tokenizer), |source| ChatTemplate::new(&source, tokenizer))?)
}

impl Session {
    pub fn load(setup: Setup) -> Result<Self> {
        let interrupt = Interrupt::on_ctrl_c()?;
        let mut engine = load(setup, &interrupt)?;
        let sequence = engine.sequence()?;
        engine.set_adapter(sequence, (engine.adapters() > 0).then_some(0))?;
        interrupt.as_error()?;
        Ok(Self { sequence, engine, interrupt })
    }

    /// Ctrl-C stops the answer, which is then returned as far as it got. So does an earlier one, until it is cleared.
    pub fn answer(&mut self, prompt: Prompt, request: &Request, echo: Echo) -> Result<Reply> {
        let Prompt { ids: prompt, grammar, mut parser } = prompt;
        let request = Request { prompt, grammar, ..request.clone() };
        let prompt_tokens = request.prompt.len();
        let bar = terminal::token_bar("Reading the prompt");
        let mut printed = Ok(());
        let mut transcript = Transcript { echo, text: String::new(), reasoning: String::new() };
        let generation = self.engine.generate(self.sequence, request, &mut |event| {
            match event {
                Event::Prefill { done, total } => terminal::advance(&bar, done as u64, total as u64),
                Event::Token { text, .. } if printed.is_ok() => printed = transcript.add(parser.push(&text)),
                Event::Token { .. } => {}
            }
            if printed.is_ok() { self.interrupt.check() } else { ControlFlow::Break(()) }
        });
        drop(bar);
        printed?;
        transcript.add(parser.finish())?;
        transcript.end_line()?;
        terminal::notices(self.engine.take_notices());
        let generation = generation?;
        if generation.stop == Stop::ContextFull {
            let context = self.engine.plan().context;
            terminal::notices([format!("the answer stopped because the context of {context} tokens is full")]);
        }
        if generation.stop != Stop::Cancelled {
            terminal::note(speeds(prompt_tokens, &generation));
        }
        Ok(Reply { text: transcript.text, reasoning: transcript.reasoning, generation })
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
