//! The impls are written by hand, so that the hooks' second build compiles no procedural macro.

use std::{fmt, io};

use outcore_system::Bytes;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub enum Error {
    /// The budgets, the card or the machine are full. A program sees its API's error for that.
    NoRoom(Bytes),
    NoRoomToSleep,
    Busy,
    Driver {
        call: &'static str,
        code: i32,
    },
    Corrupt,
    Disk(io::Error),
    CannotSleep,
    CannotMove(Bytes),
    StaysInRam,
    CannotJoin,
    UnseenUser(String),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRoom(size) => write!(
                f,
                "there is no room for {size} within the budgets\n  \
                 raise --vram or --ram, or end what else uses the card"
            ),
            Self::NoRoomToSleep => {
                write!(f, "there is no room for the snapshot\n  raise --ram or --disk, or free some RAM")
            }
            Self::Busy => write!(
                f,
                "the program is capturing a stream, or its GPU work has not ended\n  try again when it is idle"
            ),
            Self::Driver { call, code } => write!(f, "{call} failed with code {code}\n  nothing is lost, so try again"),
            Self::Corrupt => write!(
                f,
                "the snapshot is damaged, so the program cannot wake\n  check the disk and the RAM, and start it again"
            ),
            Self::Disk(error) => {
                write!(f, "the snapshot's file failed: {error}\n  check the disk of --cache-dir, and try again")
            }
            Self::CannotSleep => write!(
                f,
                "this driver cannot take memory from under a program, so it cannot sleep\n  end it to free the card"
            ),
            Self::CannotMove(size) => write!(
                f,
                "{size} of the program's VRAM cannot move on this driver\n  \
                 give at least that, or restart it with this --vram"
            ),
            Self::StaysInRam => write!(
                f,
                "memory that another device already reaches in RAM cannot be exported\n  \
                 raise --vram, or export it first"
            ),
            Self::CannotJoin => write!(
                f,
                "the bytes at its offset are held by another resource or by memory that it cannot use\n  \
                 raise --vram, give it an allocation of its own, or run the program without wrap"
            ),
            Self::UnseenUser(library) => write!(
                f,
                "the program has {library} open, which reaches GPU memory without wrap's knowledge, so that \
                 memory stays where it is\n  \
                 turn that feature off in the program, or end the program to free the card"
            ),
        }
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Disk(error)
    }
}
