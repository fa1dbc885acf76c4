//! outcore's own folders among the user's. Each is `None` if the user has no home folder.
//!
//! XDG's variables move them as they do on Linux, and as they move Hugging Face's cache on any system.

use std::env;
use std::path::PathBuf;

use crate::folder_in_variable;

pub const TEMPORARY_FOLDER_VARIABLE: &str = "TMP";

/// It follows the user from machine to machine.
pub fn config_folder() -> Option<PathBuf> {
    moved("XDG_CONFIG_HOME").or_else(|| application_data("APPDATA", "Roaming"))
}

pub fn cache_folder() -> Option<PathBuf> {
    moved("XDG_CACHE_HOME").or_else(|| local("cache"))
}

/// The folder for logs, for the chat's history, and for the records of running processes.
pub fn state_folder() -> Option<PathBuf> {
    moved("XDG_STATE_HOME").or_else(|| local("state"))
}

fn moved(variable: &str) -> Option<PathBuf> {
    Some(folder_in_variable(variable)?.join("outcore"))
}

fn local(name: &str) -> Option<PathBuf> {
    Some(application_data("LOCALAPPDATA", "Local")?.join(name))
}

fn application_data(variable: &str, usual_name: &str) -> Option<PathBuf> {
    moved(variable).or_else(|| Some(env::home_dir()?.join("AppData").join(usual_name).join("outcore")))
}
