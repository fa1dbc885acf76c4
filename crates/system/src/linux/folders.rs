//! outcore's own folders among the user's. Each is `None` if the user has no home folder.

use std::env;
use std::path::PathBuf;

use crate::folder_in_variable;

pub const TEMPORARY_FOLDER_VARIABLE: &str = "TMPDIR";

pub fn config_folder() -> Option<PathBuf> {
    user_folder("XDG_CONFIG_HOME", ".config")
}

pub fn cache_folder() -> Option<PathBuf> {
    user_folder("XDG_CACHE_HOME", ".cache")
}

/// The folder for logs, for the chat's history, and for the records of running processes.
pub fn state_folder() -> Option<PathBuf> {
    user_folder("XDG_STATE_HOME", ".local/state")
}

fn user_folder(variable: &str, under_home: &str) -> Option<PathBuf> {
    Some(folder_in_variable(variable).or_else(|| Some(env::home_dir()?.join(under_home)))?.join("outcore"))
}
