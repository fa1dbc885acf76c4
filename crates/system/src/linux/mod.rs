//! Linux's side of this crate, with one file for each job. No public signature has a type that only Linux has, so a
//! port to another system is a folder like this one.

mod files;
mod folders;
mod heap;
mod mapping;
mod memory;
mod process;
mod procfs;
#[cfg(feature = "signals")]
mod signals;
mod sockets;
mod stdin;

pub use files::{
    FileTimes, allows_execution, file_times, free_space, path_from_bytes, private_file, private_folder, read_at,
    read_some_at, reopen_direct, symlink_file, write_at,
};
pub use folders::{cache_folder, config_folder, state_folder};
pub use heap::{HeapTrimmer, share_one_heap};
pub use mapping::{Mapping, prefer_huge_pages};
pub use memory::{Ram, address_room, peak_resident, ram};
pub use process::{ask_to_end, leave_terminal, process_name, replace_process};
#[cfg(feature = "signals")]
pub use signals::Signal;
pub use sockets::{allow_many_connections, set_send_timeout};
pub use stdin::StandardInput;
