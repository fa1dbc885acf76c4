//! How calls end.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use outcore::{Error, PlanError, StateError};

#[repr(C)]
#[derive(Clone, Copy)]
#[allow(clippy::upper_case_acronyms)]
pub enum outcore_status {
    OUTCORE_OK = 0,
    OUTCORE_INVALID_ARGUMENT = 1,
    /// Another thread is using the handle, or a step is under way.
    OUTCORE_BUSY = 2,
    /// The pool lacks pages, or all sequences are in use.
    OUTCORE_POOL_EXHAUSTED = 3,
    /// A model does not fit in the budgets for memory, or a request in its sequence's budget or the context.
    OUTCORE_BUDGET_EXCEEDED = 4,
    /// A saved state is from another model, another adapter or a later release.
    OUTCORE_BLOB_MISMATCHED = 5,
    OUTCORE_BLOB_CORRUPT = 6,
    /// The system refused memory that the budgets allow.
    OUTCORE_OUT_OF_MEMORY = 7,
    /// Only freeing the engine and loading another helps.
    OUTCORE_DEVICE_LOST = 8,
    OUTCORE_BUFFER_TOO_SHORT = 9,
    /// A progress function returned false.
    OUTCORE_CANCELLED = 10,
    /// A file or a device cannot be used.
    OUTCORE_FAILED = 11,
    /// A fault in outcore. The handle is of no more use, and can be freed.
    OUTCORE_INTERNAL = 12,
}

use outcore_status::*;

pub(crate) struct Refusal(pub outcore_status, pub String);

pub(crate) type Outcome<T = ()> = Result<T, Refusal>;

pub(crate) fn invalid(message: impl Into<String>) -> Refusal {
    Refusal(OUTCORE_INVALID_ARGUMENT, message.into())
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        use Error::*;
        let status = match &error {
            _ if error.is_device_lost() => OUTCORE_DEVICE_LOST,
            _ if error.is_out_of_memory() => OUTCORE_OUT_OF_MEMORY,
            Busy => OUTCORE_BUSY,
            PoolFull(_) | NoFreeSequence(_) | TooManyPrefixes { .. } => OUTCORE_POOL_EXHAUSTED,
            Plan(PlanError::Vram { .. } | PlanError::Ram { .. }) | PastBudget { .. } | PromptTooLong { .. } => {
                OUTCORE_BUDGET_EXCEEDED
            }
            DrafterTooLarge(_) => OUTCORE_BUDGET_EXCEEDED,
            State(StateError::OtherModel | StateError::OtherAdapter | StateError::Newer(_)) => OUTCORE_BLOB_MISMATCHED,
            State(_) => OUTCORE_BLOB_CORRUPT,
            Option { .. } | EmptyPrompt | UnknownToken { .. } | LeavesPrefix { .. } | NoAdapter { .. } | Released => {
                OUTCORE_INVALID_ARGUMENT
            }
            Idle | Plan(_) | Draft { .. } => OUTCORE_INVALID_ARGUMENT,
            Interrupted => OUTCORE_CANCELLED,
            _ => OUTCORE_FAILED,
        };
        Self(status, error.to_string())
    }
}

/// What is wrong with a text, a chat or a schema is wrong with an argument.
impl From<outcore::TextError> for Refusal {
    fn from(error: outcore::TextError) -> Self {
        invalid(error.to_string())
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Runs the body of a call, so that no panic leaves it.
pub(crate) fn guarded(body: impl FnOnce() -> Outcome) -> outcore_status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Refusal(
            OUTCORE_INTERNAL,
            format!("a fault in outcore: {}\n  please report it", cause.unwrap_or("unknown")),
        ))
    });
    let Err(Refusal(status, message)) = outcome else { return OUTCORE_OK };
    // A thread that is ending may have lost its storage already.
    MESSAGE.try_with(|own| own.replace(CString::new(message.replace('\0', "\\0")).unwrap_or_default())).ok();
    status
}

/// Why this thread's last refused call was refused: the cause, and on a second line the way out. It ends with a zero,
/// and lasts until the thread's next refusal.
#[unsafe(no_mangle)]
pub extern "C" fn outcore_message() -> *const c_char {
    MESSAGE.try_with(|own| own.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
