//! What a user should be told, though the work goes on.

use std::fmt;
use std::path::PathBuf;

use outcore_memory::Bytes;
use outcore_vulkan::Features;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Notice {
    /// No context was asked for, and the budgets hold less than the model's own.
    ContextShortened {
        context: usize,
        own: usize,
    },
    ContextBeyondModel {
        context: usize,
        own: usize,
    },
    /// The VRAM budget was more than is free, and has been lowered.
    VramLowered {
        asked: Bytes,
        free: Bytes,
    },
    DiskLowered {
        asked: Bytes,
        free: Bytes,
    },
    /// No budget for the disk was given, and the cache is larger than the default.
    CacheCut {
        cached: Bytes,
        quota: Bytes,
    },
    /// Requests go on, and their pages are written later.
    CacheLocked {
        folder: PathBuf,
    },
    /// Other processes' spill files have the room that this one's needs.
    WaitingForDisk,
    RamAboveAvailable {
        asked: Bytes,
        available: Bytes,
    },
    /// A limit on the address space holds less than the RAM budget, which has been lowered to this.
    AddressSpace(Bytes),
    /// There is a VRAM budget, and the CPU runs the model.
    VramUnused,
    /// The driver refused VRAM that the budget allowed.
    VramRefused,
    /// The system refused RAM that the budget allowed. A GPU's driver may pin only part of it.
    RamRefused,
    /// The system allows the process other VRAM than it did, and there is a new plan for this much.
    VramChanged {
        vram: Bytes,
    },
    /// It allows less than any plan needs.
    VramOverdrawn {
        allowed: Bytes,
    },
    /// A second card that `auto` would have added has failed.
    CardLeftOut {
        name: String,
        cause: String,
    },
    /// The cards differ, and 16-bit matrices are on each, so none uses its float matrix units.
    SharedArithmetic,
    /// The driver has pinned less RAM than it reported, and the rest is pageable.
    PinningRefused,
    /// Other programs have taken VRAM during a sleep, or given it back, and there is a new plan for this much.
    WokeWith {
        vram: Bytes,
    },
    /// These bytes of weights have room in no memory.
    OnDisk(Bytes),
    /// Decoding would be about this many times as fast if the CPU could take 16-bit matrices.
    FasterNumerics {
        times: f64,
    },
    ProfileNotKept {
        folder: PathBuf,
        cause: String,
    },
    /// Requests go on, and their context is computed again after a restart.
    ContextNotKept {
        folder: PathBuf,
        cause: String,
    },
    /// This much of a full context has room in no memory.
    ContextSpills(Bytes),
    /// A saved state's KV came from other arithmetic, other KV types or another copy of the model.
    StateRecomputed {
        tokens: usize,
    },
    /// [`crate::Draft::Auto`] has this draft model guess, beside n-grams.
    Drafter {
        name: String,
    },
    /// It has found this one, which nobody asked for, and goes on without it.
    DrafterLeftOut {
        name: String,
        cause: String,
    },
    /// The drafter's own context, or its pool, has no room for a sequence, which then gets no drafts.
    DrafterFull {
        context: usize,
    },
    /// The draft model's guesses do not pay, so the model has its memory until they are tried again.
    DrafterRests,
    /// There is no memory for both the model and its draft model, which is tried again later.
    DrafterLacksMemory,
    /// A recurrent state could not take the drafts that were right, so its sequence goes back to a checkpoint.
    DraftsNotKept {
        cause: String,
    },
    /// [`crate::Draft::Ngram`] has taken its place.
    DrafterFailed {
        cause: String,
    },
    /// The self-check failed with some device features, and fewer are now in use.
    PlainerKernels {
        failed: Features,
        cause: String,
        next: Features,
    },
    /// `--device auto` chose a GPU that does not work, and the CPU runs the model.
    GpuFailed {
        name: String,
        cause: String,
    },
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ContextShortened { context, own } => {
                write!(f, "the context is {context} tokens, which is what the budgets hold of the model's {own}")
            }
            Self::ContextBeyondModel { context, own } => {
                write!(f, "the model was made for a context of {own}, not {context}, and may answer badly beyond it")
            }
            Self::VramLowered { asked, free } => write!(f, "--vram is {asked}, but only {free} is free: using that"),
            Self::DiskLowered { asked, free } => write!(f, "--disk is {asked}, but only {free} is free: using that"),
            Self::CacheCut { cached, quota } => {
                write!(f, "the cache has {cached}, and new pages cut it to the default quota of {quota}: see --disk")
            }
            Self::CacheLocked { folder } => {
                write!(f, "another process has the lock on {}, so new pages are written later", folder.display())
            }
            Self::WaitingForDisk => {
                write!(f, "requests wait until other processes' spilled context leaves room: raise --disk or --ram")
            }
            Self::RamAboveAvailable { asked, available } => {
                write!(f, "--ram is {asked}, but only {available} is available: the system may swap, or end the run")
            }
            Self::AddressSpace(ram) => {
                write!(f, "the limit on the address space (ulimit -v or -d) leaves {ram} of RAM: using that")
            }
            Self::VramUnused => write!(f, "--vram has no effect, because the CPU runs the model"),
            Self::VramRefused => write!(f, "the driver refused some VRAM, so RAM takes its place, which is slower"),
            Self::RamRefused => {
                write!(f, "the system refused some RAM, so the model's files take its place, which is slower")
            }
            Self::VramChanged { vram } => write!(f, "other programs have changed the free VRAM: going on with {vram}"),
            Self::VramOverdrawn { allowed } => write!(
                f,
                "other programs leave only {allowed} of VRAM, which is too little, so the driver may page and be slow"
            ),
            Self::CardLeftOut { name, cause } => write!(f, "going on without the second card, {name}: {cause}"),
            Self::SharedArithmetic => {
                write!(f, "the cards differ, so they use the arithmetic that they share, as with --numerics portable")
            }
            Self::PinningRefused => write!(
                f,
                "the driver pins only a part of RAM, and the GPU gets the rest through copies, which is slower"
            ),
            Self::WokeWith { vram } => write!(f, "the free VRAM has changed during the sleep: going on with {vram}"),
            Self::OnDisk(bytes) => {
                write!(
                    f,
                    "{bytes} of weights do not fit in memory beside the context, and are read from disk as needed"
                )
            }
            Self::FasterNumerics { times } => {
                write!(
                    f,
                    "--numerics fast would let the CPU help with 16-bit weights, at about {times:.1} times the speed"
                )
            }
            Self::ProfileNotKept { folder, cause } => {
                write!(
                    f,
                    "cannot write to {} ({cause}), so each run measures the machine: set --cache-dir",
                    folder.display()
                )
            }
            Self::ContextNotKept { folder, cause } => {
                write!(f, "cannot keep context in {} ({cause}): set --cache-dir, or --disk 0", folder.display())
            }
            Self::ContextSpills(bytes) => {
                write!(f, "the last {bytes} of a full context do not fit in memory, and would be read from disk")
            }
            Self::StateRecomputed { tokens } => {
                write!(
                    f,
                    "the state was saved with other files, kernels or KV types: computed its {tokens} tokens again"
                )
            }
            Self::Drafter { name } => write!(f, "drafting with {name}, and with n-grams"),
            Self::DrafterLeftOut { name, cause } => write!(f, "not drafting with {name}: {cause}"),
            Self::DrafterFull { context } => {
                write!(f, "a sequence gets no drafts: the drafter's context of {context} tokens has no room for it")
            }
            Self::DrafterRests => {
                f.write_str("the drafter's guesses do not pay now, so the model gets its memory for a while")
            }
            Self::DrafterLacksMemory => {
                f.write_str("there is too little memory for the drafter now, so it rests for a while")
            }
            Self::DraftsNotKept { cause } => write!(f, "an answer is computed again from a checkpoint: {cause}"),
            Self::DrafterFailed { cause } => write!(f, "drafting with ngram, because the drafter failed: {cause}"),
            Self::PlainerKernels { failed, cause, next } => {
                write!(f, "the GPU failed the self-check with features {failed} ({cause}): going on with {next}")
            }
            Self::GpuFailed { name, cause } => write!(f, "using the CPU, because {name} does not work: {cause}"),
        }
    }
}
