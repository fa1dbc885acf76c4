use outcore_system::Bytes;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The budgets, the card or the machine are full. A program sees its API's error for that.
    #[error("there is no room for {0} within the budgets\n  raise --vram or --ram, or end what else uses the card")]
    NoRoom(Bytes),
    #[error("there is no room for the snapshot\n  raise --ram or --disk, or free some RAM")]
    NoRoomToSleep,
    #[error("the program is capturing a stream, or its GPU work has not ended\n  try again when it is idle")]
    Busy,
    #[error("{call} failed with code {code}\n  nothing is lost, so try again")]
    Driver { call: &'static str, code: i32 },
    #[error("the snapshot is damaged, so the program cannot wake\n  check the disk and the RAM, and start it again")]
    Corrupt,
    #[error("the snapshot's file failed: {0}\n  check the disk of --cache-dir, and try again")]
    Disk(#[from] std::io::Error),
    #[error("this driver cannot take memory from under a program, so it cannot sleep\n  end it to free the card")]
    CannotSleep,
    #[error(
        "{0} of the program's VRAM cannot move on this driver\n  give at least that, or restart it with this --vram"
    )]
    CannotMove(Bytes),
    #[error("memory that another device already reaches in RAM cannot be exported\n  raise --vram, or export it first")]
    StaysInRam,
    #[error(
        "the bytes at its offset are held by another resource or by memory that it cannot use\n  raise --vram, give \
         it an allocation of its own, or run the program without wrap"
    )]
    CannotJoin,
    #[error(
        "the program has {0} open, which reaches GPU memory without wrap's knowledge, so that memory stays where it \
         is\n  turn that feature off in the program, or end the program to free the card"
    )]
    UnseenUser(String),
}
