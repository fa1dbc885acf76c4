//! `outcore wrap`: becomes another program, with the hooks in its environment.

use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hasher};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, process};

use anyhow::{Context, Result, anyhow, ensure};
use outcore_hooks::LIBRARY;
use outcore_system::{self as system, Bytes};
use outcore_wrap::Settings;
use serde_json::json;

use super::programs;
use crate::flags::{CacheDir, seconds};
use crate::terminal;

const LIBRARY_NAME: &str = "liboutcore_hooks.so";
/// Under each folder of `XDG_DATA_DIRS`, where every version of Vulkan's loader looks.
const LAYERS: &str = "vulkan/implicit_layer.d";

#[derive(clap::Args)]
pub struct Args {
    /// The most that it allocates on the card, as in 8GiB [default: what is free, less --headroom]
    #[arg(long, value_name = "SIZE")]
    vram: Option<Bytes>,
    /// The most RAM that stands in for VRAM or holds snapshots [default: what is available, less a floor]
    #[arg(long, value_name = "SIZE")]
    ram: Option<Bytes>,
    /// The most that snapshots take on disk [default: 10 GiB, or a tenth of the free space]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Bytes>,
    /// VRAM to leave free for the driver, the desktop and others [default: 768 MiB, or a sixteenth of --vram if less]
    #[arg(long, value_name = "SIZE")]
    headroom: Option<Bytes>,
    /// Give back the VRAM after this long without a GPU call. The next one wakes the program
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    idle_sleep: Option<Duration>,
    #[command(flatten)]
    cache: CacheDir,
    /// A Vulkan, CUDA or HIP program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// The program takes this process over, so its signals and its exit status are the caller's to see.
pub fn execute(args: Args) -> Result<()> {
    let cache = args.cache.path().context("cannot tell where the user's cache folder is\n  set --cache-dir")?;
    let folder = std::path::absolute(cache)?.join("wrap");
    let hooks = unpack(&folder)?;
    let mut command = process::Command::new(&args.command[0]);
    command.args(&args.command[1..]).envs(settings(&args, folder)?.variables());
    let mut put_first = |variable, first: &Path, default: Option<&str>| {
        let rest = env::var_os(variable).filter(|rest| !rest.is_empty()).or(default.map(OsString::from));
        let parts: Vec<&OsStr> = [first.as_os_str()].into_iter().chain(rest.as_deref()).collect();
        command.env(variable, parts.join(OsStr::new(":")));
    };
    put_first("LD_PRELOAD", &hooks.join(LIBRARY_NAME), None);
    put_first("XDG_DATA_DIRS", &hooks, Some("/usr/local/share:/usr/share"));
    // The loader then looks nowhere else.
    if env::var_os("VK_IMPLICIT_LAYER_PATH").is_some() {
        put_first("VK_IMPLICIT_LAYER_PATH", &hooks.join(LAYERS), None);
    }
    let error = system::replace_process(&mut command);
    terminal::error(&anyhow!("cannot run {:?}: {error}\n  check its name, and give it after --", args.command[0]));
    // As a shell does.
    process::exit(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}

fn settings(args: &Args, snapshots: PathBuf) -> Result<Settings> {
    let machine = system::ram().ok_or(outcore::Error::UnknownRam)?;
    let spare = machine.available - machine.floor();
    let free = system::free_space(&snapshots).unwrap_or_default();
    if let Some(ram) = args.ram.filter(|&ram| ram > spare) {
        terminal::notices([format_args!(
            "--ram is {ram}, and the machine has {spare} to spare. Past that, allocations fail"
        )]);
    }
    let bounded = |size: Bytes| size.min(Settings::NO_CAP);
    let vram = args.vram.map_or(Settings::NO_CAP, bounded);
    // An earlier `wrap` may have had this id.
    programs::folder()?.set_cap(process::id(), None)?;
    Ok(Settings {
        family: process::id(),
        vram,
        ram: args.ram.map_or(spare, bounded),
        disk: args.disk.map_or(system::default_disk(free), bounded),
        headroom: args.headroom.map_or(system::DEFAULT_HEADROOM.min(Bytes(vram.0 / 16)), bounded),
        floor: machine.floor(),
        idle_sleep: args.idle_sleep,
        records: programs::records_path()?,
        snapshots,
    })
}

/// Writes the library and the layer's manifest, in a folder of this version's own, and returns that.
fn unpack(parent: &Path) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    hasher.write(LIBRARY);
    let folder = parent.join(format!("{:016x}", hasher.finish()));
    let shown = parent.display();
    ensure!(
        folder.to_str().is_some_and(|path| !path.contains([' ', ':'])),
        "a library cannot be preloaded from {shown}, whose path has a space, a colon or stray bytes\n  set --cache-dir"
    );
    let manifest = json!({"file_format_version": "1.1.2", "layer": {
        "name": "VK_LAYER_OUTCORE_wrap",
        "type": "GLOBAL",
        "library_path": folder.join(LIBRARY_NAME),
        "api_version": "1.4.0",
        "implementation_version": "1",
        "description": "More memory than the card has",
        "functions": {"vkNegotiateLoaderLayerInterfaceVersion": "outcore_negotiate_layer"},
        "disable_environment": {"OUTCORE_WRAPPED_WITHOUT_VULKAN": "1"},
    }});
    let put = |path: PathBuf, bytes: &[u8]| {
        if fs::read(&path).is_ok_and(|found| found == bytes) {
            return Ok(());
        }
        // Running programs have the old file mapped.
        let draft = path.with_extension(format!("{}.new", process::id()));
        fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, path)).inspect_err(|_| drop(fs::remove_file(draft)))
    };
    system::private_folder(parent)
        .and_then(|()| fs::create_dir_all(folder.join(LAYERS)))
        .and_then(|()| put(folder.join(LIBRARY_NAME), LIBRARY))
        .and_then(|()| put(folder.join(LAYERS).join("outcore.json"), manifest.to_string().as_bytes()))
        .map_err(|error| anyhow!("cannot write to {shown}: {error}\n  set --cache-dir"))?;
    let runs_code = system::allows_execution(&folder)?;
    ensure!(runs_code, "{shown} is on a disk that is mounted noexec, so no library loads from it\n  set --cache-dir");
    Ok(folder)
}
