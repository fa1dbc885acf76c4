//! Requests, the steps that answer them, and their answers.

use std::ffi::c_char;

use outcore::{Generation, Request, Sampling, StepState, Stepper, Stop};

use crate::arguments::{Buffer, given, list, read_sized, unless_zero, write_sized};
use crate::engine::{outcore_engine, with_engine, with_loaded};
use crate::sequences::outcore_sequence;
use crate::status::{Outcome, invalid, outcore_status};
use crate::text::outcore_schema;

/// With all else zero, it takes the best token each time, up to an end token.
#[repr(C)]
pub struct outcore_request {
    pub size: usize,
    /// They follow the sequence's own, unless OUTCORE_REQUEST_WHOLE is set.
    pub tokens: *const u32,
    pub token_count: usize,
    pub max_tokens: usize,
    /// One that was made for another model is compiled again each time.
    pub schema: *const outcore_schema,
    /// As the flags of these names. Zero turns each off.
    pub seed: u64,
    pub top_k: usize,
    pub temp: f32,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Default: 64.
    pub repeat_last_n: usize,
    /// Any of the OUTCORE_REQUEST flags.
    pub flags: u64,
}

/// The tokens replace the sequence's. What they share with those is not computed again.
pub const OUTCORE_REQUEST_WHOLE: u64 = 1;
/// It computes the prompt, and draws no token.
pub const OUTCORE_REQUEST_PROMPT_ONLY: u64 = 2;
/// For outcore_logits.
pub const OUTCORE_REQUEST_KEEP_LOGITS: u64 = 4;
pub const OUTCORE_REQUEST_IGNORE_EOS: u64 = 8;

#[repr(C)]
#[allow(clippy::upper_case_acronyms)]
pub enum outcore_stop {
    OUTCORE_RUNNING = 0,
    /// The model gave an end token.
    OUTCORE_STOP_END = 1,
    /// It reached `max_tokens`.
    OUTCORE_STOP_LENGTH = 2,
    /// It reached the end of the context, of its sequence's budget, or of the pool's room.
    OUTCORE_STOP_FULL = 3,
    /// It was finished while it ran; or it has failed, and outcore_finish says why.
    OUTCORE_STOP_EARLY = 4,
}

#[repr(C)]
pub struct outcore_answer {
    pub size: usize,
    pub tokens: usize,
    pub text_length: usize,
    /// The tokens of the prompt that were not computed again.
    pub cached_tokens: usize,
    pub drafted: usize,
    pub accepted: usize,
    /// From outcore_finish: a hash of every logit that a token was chosen from, in hexadecimal with a terminator.
    pub logits_digest: [c_char; 72],
    pub stop: outcore_stop,
}

#[repr(C)]
#[allow(clippy::upper_case_acronyms)]
pub enum outcore_step_state {
    /// No step is under way, so that all other calls work.
    OUTCORE_STEP_DONE = 0,
    /// It waits for more layers.
    OUTCORE_STEP_PAUSED = 1,
    OUTCORE_STEP_WORKING = 2,
}

fn summary(answer: &Generation, running: bool) -> outcore_answer {
    let mut logits_digest = [0; 72];
    logits_digest[..71].iter_mut().zip(answer.logits_digest.bytes()).for_each(|(own, byte)| *own = byte as c_char);
    outcore_answer {
        size: 0,
        tokens: answer.tokens.len(),
        text_length: answer.text.len(),
        cached_tokens: answer.cached_tokens,
        drafted: answer.speculation.drafted,
        accepted: answer.speculation.accepted,
        logits_digest,
        stop: match answer.stop {
            _ if running => outcore_stop::OUTCORE_RUNNING,
            Stop::End => outcore_stop::OUTCORE_STOP_END,
            Stop::Length => outcore_stop::OUTCORE_STOP_LENGTH,
            Stop::ContextFull => outcore_stop::OUTCORE_STOP_FULL,
            Stop::Cancelled => outcore_stop::OUTCORE_STOP_EARLY,
        },
    }
}

/// Starts a request, in place of any that the sequence has. It is admitted only if it has the room to finish.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_submit(
    engine: Option<&outcore_engine>,
    sequence: outcore_sequence,
    request: *const outcore_request,
) -> outcore_status {
    with_engine(engine, |engine| {
        // SAFETY: the crate's rule, and zeros are a valid request.
        let own = unsafe { read_sized(request, "the request") }?;
        // SAFETY: the crate's rule.
        let (tokens, schema) = unsafe { (list(own.tokens, own.token_count, "the tokens")?, own.schema.as_ref()) };
        if own.flags >= 2 * OUTCORE_REQUEST_IGNORE_EOS {
            return Err(invalid("the request has flags of a later release\n  update outcore, or leave them out"));
        }
        let has = |flag| own.flags & flag != 0;
        let usual = Sampling::default();
        let sampling = Sampling {
            temperature: own.temp,
            top_k: own.top_k,
            top_p: unless_zero(own.top_p).unwrap_or(1.0),
            min_p: own.min_p,
            repeat_penalty: unless_zero(own.repeat_penalty).unwrap_or(1.0),
            presence_penalty: own.presence_penalty,
            frequency_penalty: own.frequency_penalty,
            repeat_last_n: unless_zero(own.repeat_last_n).unwrap_or(usual.repeat_last_n),
            seed: own.seed,
            ..usual
        };
        let before = if has(OUTCORE_REQUEST_WHOLE) { &[] } else { engine.tokens(sequence.into())? };
        let request = Request {
            max_tokens: if has(OUTCORE_REQUEST_PROMPT_ONLY) { Some(0) } else { unless_zero(own.max_tokens) },
            sampling,
            ignore_eos: has(OUTCORE_REQUEST_IGNORE_EOS),
            keep_logits: has(OUTCORE_REQUEST_KEEP_LOGITS),
            grammar: schema.map(|schema| schema.0.clone()),
            ..Request::new([before, tokens].concat())
        };
        Ok(engine.submit(sequence.into(), request)?)
    })
}

fn stepping(
    engine: Option<&outcore_engine>,
    state: Option<&mut outcore_step_state>,
    call: impl FnOnce(&mut Stepper) -> Outcome<StepState>,
) -> outcore_status {
    with_loaded(engine, |loaded| {
        let out = given(state, "the pointer for the state")?;
        *out = match call(&mut loaded.stepper)? {
            StepState::Done(_) => outcore_step_state::OUTCORE_STEP_DONE,
            StepState::Paused => outcore_step_state::OUTCORE_STEP_PAUSED,
            StepState::Working => outcore_step_state::OUTCORE_STEP_WORKING,
        };
        Ok(())
    })
}

/// Runs at most so many `layers` of one step over all running requests, or for 0 the rest of it. Slicing changes no bit.
/// A step that fails is over.
#[unsafe(no_mangle)]
pub extern "C" fn outcore_step(
    engine: Option<&outcore_engine>,
    layers: usize,
    state: Option<&mut outcore_step_state>,
) -> outcore_status {
    stepping(engine, state, |stepper| Ok(stepper.run(unless_zero(layers).unwrap_or(Stepper::ALL))?))
}

/// The same, but it returns at once, and the layers run on a thread of the library's.
#[unsafe(no_mangle)]
pub extern "C" fn outcore_step_submit(engine: Option<&outcore_engine>, layers: usize) -> outcore_status {
    with_loaded(engine, |loaded| Ok(loaded.stepper.submit(unless_zero(layers).unwrap_or(Stepper::ALL))?))
}

/// Never waits. If the step has ended, it returns that step's status.
#[unsafe(no_mangle)]
pub extern "C" fn outcore_step_poll(
    engine: Option<&outcore_engine>,
    state: Option<&mut outcore_step_state>,
) -> outcore_status {
    stepping(engine, state, |stepper| Ok(stepper.poll()?))
}

/// How far a sequence's request is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_answer_so_far(
    engine: Option<&outcore_engine>,
    sequence: outcore_sequence,
    answer: *mut outcore_answer,
) -> outcore_status {
    with_engine(engine, |engine| {
        let make = || Ok(summary(engine.answer(sequence.into())?, engine.is_running(sequence.into())));
        // SAFETY: the crate's rule.
        unsafe { write_sized(answer, "the answer", make) }
    })
}

/// The answer so far, after its first `skipped` bytes. It always ends with a whole character.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_text(
    engine: Option<&outcore_engine>,
    sequence: outcore_sequence,
    skipped: usize,
    text: *mut c_char,
    capacity: usize,
    length: Option<&mut usize>,
) -> outcore_status {
    with_engine(engine, |engine| {
        let all = engine.answer(sequence.into())?.text.as_bytes();
        let beyond = || invalid(format!("the answer has {} bytes, not {skipped}\n  skip fewer", all.len()));
        // SAFETY: the crate's rule.
        unsafe { Buffer::new(text.cast(), capacity, length) }?.fill(all.get(skipped..).ok_or_else(beyond)?)
    })
}

/// The row that the last token was drawn from, or with OUTCORE_REQUEST_PROMPT_ONLY the one after the prompt.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_logits(
    engine: Option<&outcore_engine>,
    sequence: outcore_sequence,
    logits: *mut f32,
    capacity: usize,
    count: Option<&mut usize>,
) -> outcore_status {
    with_engine(engine, |engine| match &engine.answer(sequence.into())?.logits[..] {
        [] => Err(invalid(
            "this request has no logits\n  set OUTCORE_REQUEST_KEEP_LOGITS, and step until its prompt is done",
        )),
        // SAFETY: the crate's rule.
        row => unsafe { Buffer::new(logits, capacity, count) }?.fill(row),
    })
}

/// Ends a request, and frees the room that it had reserved. The sequence keeps its tokens. `answer` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_finish(
    engine: Option<&outcore_engine>,
    sequence: outcore_sequence,
    answer: *mut outcore_answer,
) -> outcore_status {
    with_engine(engine, |engine| {
        let mut finish = || Ok(summary(&engine.finish(sequence.into())?, false));
        // SAFETY: the crate's rule.
        if answer.is_null() { finish().map(drop) } else { unsafe { write_sized(answer, "the answer", finish) } }
    })
}
