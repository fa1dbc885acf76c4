//! Planning, loading, and what concerns a whole engine.

use std::collections::VecDeque;
use std::ffi::{c_char, c_void};
use std::ops::ControlFlow;
use std::str::FromStr;
use std::sync::Mutex;

use outcore::{Bytes, Devices, Engine, Error, Notice, Options, Setup, Stepper, Usage};

use crate::arguments::{Buffer, free, given, list, locked, path, read_sized, string, unless_zero, write_sized};
use crate::status::{Outcome, guarded, outcore_status};
use crate::text::outcore_model;

/// Notices that nobody reads are dropped beyond so many.
const MAX_NOTICES: usize = 256;

/// A loaded model.
pub struct outcore_engine(Mutex<Loaded>);

pub(crate) struct Loaded {
    pub stepper: Stepper,
    notices: VecDeque<Notice>,
}

/// Each field but the last two means what the flag of that name means to the command.
#[repr(C)]
pub struct outcore_options {
    pub size: usize,
    /// "auto", "cpu", "vulkan:N", or several such cards with commas between them. `vram` is for each.
    pub device: *const c_char,
    /// "exact", "portable" or "fast".
    pub numerics: *const c_char,
    /// Budgets, in bytes. `ram` is the peak of what outcore takes, and the rest of the process is not counted.
    pub vram: u64,
    pub headroom: u64,
    pub ram: u64,
    pub disk: u64,
    /// Without one, nothing is written to disk.
    pub cache_dir: *const c_char,
    /// "f16", "q8_0" or "q4_0".
    pub cache_type_k: *const c_char,
    pub cache_type_v: *const c_char,
    pub ctx_size: usize,
    /// The most tokens in a step, which bounds the time of a layer.
    pub ubatch_size: usize,
    pub threads: usize,
    /// How many sequences may exist at once. Default: 1.
    pub parallel: usize,
    /// The paths of LoRA adapters.
    pub lora: *const *const c_char,
    pub lora_count: usize,
    /// "auto", "off", "ngram", "self" or "mtp".
    pub draft: *const c_char,
    pub model_draft: *const c_char,
    pub draft_max: usize,
    /// Fixes the pool at so many pages of 16 positions. Default: enough for every sequence to be full.
    pub pages: usize,
    /// To test a program's recovery: the step with this number, from 1, finds the device lost.
    pub lose_device_at: u64,
}

#[repr(C)]
pub struct outcore_bytes {
    pub vram: u64,
    pub ram: u64,
    pub disk: u64,
}

#[repr(C)]
pub struct outcore_plan_info {
    pub size: usize,
    /// What is held once every sequence is full, and the smallest budgets that run.
    pub bytes: outcore_bytes,
    pub minimum_bytes: outcore_bytes,
    pub ctx_size: usize,
    /// The pages that a sequence of a recurrent model, or one with windows, takes beside its history.
    pub state_pages: usize,
}

#[repr(C)]
pub struct outcore_statistics {
    pub size: usize,
    /// What is held now.
    pub bytes: outcore_bytes,
    pub budgets: outcore_bytes,
    pub total_pages: usize,
    /// Neither held nor reserved. The cached ones are among them.
    pub free_pages: usize,
    pub cached_pages: usize,
    pub shared_pages: usize,
    /// The steps since the load, and the tokens that they computed.
    pub steps: u64,
    pub tokens: u64,
    /// The share of chosen experts that were in the fastest tier. It is 1 if they all are.
    pub expert_hit_rate: f64,
    pub asleep: bool,
}

/// Is told the bytes that have been read, and their total. If it returns false, the load is cancelled.
pub type outcore_progress = Option<unsafe extern "C" fn(user: *mut c_void, done: u64, total: u64) -> bool>;

impl From<Usage> for outcore_bytes {
    fn from(Usage { vram, ram, disk }: Usage) -> Self {
        Self { vram: vram.0, ram: ram.0, disk: disk.0 }
    }
}

unsafe fn parsed<T: FromStr<Err = Error> + Default>(start: *const c_char, name: &str) -> Outcome<T> {
    // SAFETY: the crate's rule.
    Ok(unsafe { string(start, name) }?.map(str::parse).transpose()?.unwrap_or_default())
}

unsafe fn setup(model: Option<&outcore_model>, options: *const outcore_options) -> Outcome<Setup> {
    let bytes = |count| unless_zero(count).map(Bytes);
    let usual = Options::default();
    // SAFETY: the crate's rule, and zeros are valid options.
    let own = unsafe { read_sized(options, "the options") }?;
    // SAFETY: the crate's rule.
    let options = unsafe {
        let kv_type = |start, name| {
            Ok::<_, crate::status::Refusal>(string(start, name)?.map(Options::kv_type).transpose()?.unwrap_or_default())
        };
        let adapter = |&start| given(path(start, "a path in lora")?, "a path in lora");
        let adapters = list(own.lora, own.lora_count, "lora")?.iter().map(adapter);
        let Devices { first: device, others: other_cards } = parsed(own.device, "device")?;
        Options {
            device,
            other_cards,
            numerics: parsed(own.numerics, "numerics")?,
            vram: bytes(own.vram),
            headroom: bytes(own.headroom),
            ram: bytes(own.ram),
            disk: bytes(own.disk),
            cache_dir: path(own.cache_dir, "cache_dir")?,
            cache_type_k: kv_type(own.cache_type_k, "cache_type_k")?,
            cache_type_v: kv_type(own.cache_type_v, "cache_type_v")?,
            context: unless_zero(own.ctx_size),
            ubatch: unless_zero(own.ubatch_size),
            threads: unless_zero(own.threads),
            parallel: own.parallel.max(1),
            adapters: adapters.collect::<Outcome<_>>()?,
            draft: parsed(own.draft, "draft")?,
            draft_model: path(own.model_draft, "model_draft")?,
            draft_max: unless_zero(own.draft_max).unwrap_or(usual.draft_max),
            pages: unless_zero(own.pages),
            ..usual
        }
    };
    Ok(Setup::new(&given(model, "the model")?.0, &options)?.losing_device_after(own.lose_device_at.checked_sub(1)))
}

/// Runs a call that has the handle to itself.
pub(crate) fn with_loaded(
    engine: Option<&outcore_engine>,
    body: impl FnOnce(&mut Loaded) -> Outcome,
) -> outcore_status {
    guarded(|| body(&mut *locked(&given(engine, "the engine")?.0, "engine")?))
}

/// The same, between steps.
pub(crate) fn with_engine(
    engine: Option<&outcore_engine>,
    body: impl FnOnce(&mut Engine) -> Outcome,
) -> outcore_status {
    with_loaded(engine, |loaded| body(loaded.stepper.engine()?))
}

/// Says what a load would take, without reading weights. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_plan(
    model: Option<&outcore_model>,
    options: *const outcore_options,
    info: *mut outcore_plan_info,
) -> outcore_status {
    let make = || {
        // SAFETY: the crate's rule.
        let setup = unsafe { setup(model, options) }?;
        let outcore::Plan { bytes, minimum_bytes, context, state_pages, .. } = *setup.plan();
        Ok(outcore_plan_info {
            size: 0,
            bytes: bytes.into(),
            minimum_bytes: minimum_bytes.into(),
            ctx_size: context,
            state_pages,
        })
    };
    // SAFETY: the crate's rule.
    guarded(|| unsafe { write_sized(info, "the info", make) })
}

/// `options` and `progress` may be null. The latter is called on this thread, with `user`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_load(
    model: Option<&outcore_model>,
    options: *const outcore_options,
    progress: outcore_progress,
    user: *mut c_void,
    engine: Option<&mut *mut outcore_engine>,
) -> outcore_status {
    guarded(|| {
        let out = given(engine, "the pointer for the engine")?;
        // SAFETY: the crate's rule.
        let setup = unsafe { setup(model, options) }?;
        // SAFETY: the function is the caller's, as is its pointer.
        let mut report = |done, total| match progress.is_none_or(|progress| unsafe { progress(user, done, total) }) {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        };
        let loaded = Loaded { stepper: Stepper::new(setup.load(&mut report)?), notices: VecDeque::new() };
        *out = Box::into_raw(Box::new(outcore_engine(Mutex::new(loaded))));
        Ok(())
    })
}

/// Frees its sequences and prefixes too. A step that is under way ends first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_engine_free(engine: *mut outcore_engine) -> outcore_status {
    // SAFETY: the crate's rule.
    guarded(|| unsafe { free(engine, |own| &own.0, "engine") })
}

/// Takes the oldest thing that a user should be told, such as that a budget was lowered. Its length is 0 if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_notice(
    engine: Option<&outcore_engine>,
    text: *mut c_char,
    capacity: usize,
    length: Option<&mut usize>,
) -> outcore_status {
    with_loaded(engine, |Loaded { stepper, notices }| {
        // SAFETY: the crate's rule.
        let out = unsafe { Buffer::new(text.cast(), capacity, length) }?;
        notices.extend(stepper.engine()?.take_notices());
        notices.truncate(MAX_NOTICES);
        out.fill(notices.front().map(Notice::to_string).unwrap_or_default().as_bytes())?;
        notices.pop_front();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_engine_statistics(
    engine: Option<&outcore_engine>,
    statistics: *mut outcore_statistics,
) -> outcore_status {
    with_engine(engine, |engine| {
        let outcore::Statistics { bytes, budgets, pages, steps, tokens, expert_hit_rate, .. } = engine.statistics();
        let own = outcore_statistics {
            size: 0,
            bytes: bytes.into(),
            budgets: budgets.into(),
            total_pages: pages.total,
            free_pages: pages.free,
            cached_pages: pages.cached,
            shared_pages: pages.shared,
            steps,
            tokens,
            expert_hit_rate: expert_hit_rate.unwrap_or(1.0),
            asleep: engine.is_asleep(),
        };
        // SAFETY: the crate's rule.
        unsafe { write_sized(statistics, "the statistics", || Ok(own)) }
    })
}

/// Gives back the VRAM, or on the CPU the weights. Sequences are kept, and whatever computes next wakes the engine.
#[unsafe(no_mangle)]
pub extern "C" fn outcore_sleep(engine: Option<&outcore_engine>) -> outcore_status {
    with_engine(engine, |engine| Ok(engine.sleep()?))
}

/// Wakes it now, with at most `vram` bytes unless that is 0.
#[unsafe(no_mangle)]
pub extern "C" fn outcore_wake(engine: Option<&outcore_engine>, vram: u64) -> outcore_status {
    with_engine(engine, |engine| Ok(engine.wake(unless_zero(vram).map(Bytes))?))
}
