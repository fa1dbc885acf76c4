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
mod terminal;

#[cfg(feature = "unnamed-files")]
pub use files::unnamed_file;
pub use files::{
    allow_holes, allows_execution, file_id, file_stamp, for_threads, free_space, is_file_name, open_watched,
    path_from_bytes, private_file, private_folder, read_at, read_some_at, reopen_direct, retry_while_busy,
    symlink_file, touch, try_lock, try_lock_shared, write_at,
};
pub use folders::{TEMPORARY_FOLDER_VARIABLE, cache_folder, config_folder, state_folder};
pub use heap::{HeapTrimmer, share_one_heap};
pub use mapping::{Mapping, prefer_huge_pages};
pub use memory::{address_room, peak_resident, ram};
pub use process::{
    ask_to_end, leave_terminal, process_name, replace_process, run_main, spawn_lasting, stderr_takes_escapes,
};
pub use sockets::{allow_many_connections, listen, set_send_timeout};
pub use stdin::{NULL_DEVICE, StandardInput};
pub use terminal::{HAS_BRACKETED_PASTE, unbracketed_paste_goes_on};
