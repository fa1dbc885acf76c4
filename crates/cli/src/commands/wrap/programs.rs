//! `outcore ps`, `sleep`, `wake` and `cap`: the programs that run under `wrap`.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use outcore_system::Bytes;
use outcore_wrap::{ControlRequest, Record, RecordFolder, Settings};
use serde_json::{Value, json};

use crate::terminal;

#[derive(clap::Args)]
pub struct ListArgs {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ProgramArgs {
    /// As `ps` shows it. That of `wrap` itself stands for all the processes under it
    pid: u32,
    #[command(flatten)]
    list: ListArgs,
}

#[derive(clap::Args)]
pub struct CapArgs {
    #[command(flatten)]
    program: ProgramArgs,
    /// The new --vram, as in 8GiB. It holds for all the processes under that `wrap`
    size: Bytes,
}

pub fn records_path() -> Result<PathBuf> {
    let state = outcore_system::state_folder();
    Ok(state.context("there is no home folder for the records of programs\n  set XDG_STATE_HOME")?.join("wrapped"))
}

pub fn folder() -> Result<RecordFolder> {
    let path = records_path()?;
    RecordFolder::open(&path).map_err(|error| anyhow!("cannot use {}: {error}\n  set XDG_STATE_HOME", path.display()))
}

pub fn list(args: ListArgs) -> Result<()> {
    show(&folder()?.records(), &args)
}

/// The processes that an id stands for.
fn named(folder: &RecordFolder, pid: u32) -> Result<Vec<Record>> {
    let records: Vec<_> = folder.records().into_iter().filter(|it| it.pid == pid || it.family == pid).collect();
    ensure!(
        !records.is_empty(),
        "no wrapped program with the id {pid} has used a GPU\n  `outcore ps` lists those that have"
    );
    Ok(records)
}

fn send(folder: &RecordFolder, records: &[Record], request: ControlRequest) -> Result<()> {
    let _spinner = terminal::spinner("Waiting for the program");
    records.iter().try_for_each(|&Record { pid, .. }| {
        request.send(folder, pid).map_err(|error| match error.kind() {
            ErrorKind::Other => anyhow!("{pid}: {error}"),
            ErrorKind::WouldBlock => anyhow!("{pid} does not answer\n  if it was stopped, let it go on, and try again"),
            _ => anyhow!("{pid} has ended, or closed its socket: {error}\n  see `outcore ps`"),
        })
    })
}

pub fn request(ProgramArgs { pid, list }: ProgramArgs, request: ControlRequest) -> Result<()> {
    let folder = folder()?;
    send(&folder, &named(&folder, pid)?, request)?;
    show(&named(&folder, pid).unwrap_or_default(), &list)
}

/// The whole family takes the new cap, or keeps the old one.
pub fn cap(CapArgs { program: ProgramArgs { pid, list }, size }: CapArgs) -> Result<()> {
    let folder = folder()?;
    let size = size.min(Settings::NO_CAP);
    let Record { family, cap: old, .. } = named(&folder, pid)?[0];
    let members = || named(&folder, family).unwrap_or_default();
    let apply = |cap| {
        folder
            .set_cap(family, Some(cap))
            .map_err(Into::into)
            .and_then(|()| send(&folder, &members(), ControlRequest::Cap(cap)))
    };
    let check = |()| {
        let held: Bytes = members().iter().map(|record| record.usage.vram).sum();
        ensure!(held <= size, "its processes together must keep {} in VRAM\n  give at least that", held.rounded_up());
        Ok(())
    };
    apply(size).and_then(check).inspect_err(|_| drop(apply(old)))?;
    show(&members(), &list)
}

fn show(records: &[Record], args: &ListArgs) -> Result<()> {
    let name = |record: &Record| outcore_system::process_name(record.pid).unwrap_or_default();
    let state = |record: &Record| if record.asleep { "asleep" } else { "awake" };
    let stored = |record: &Record| record.usage.stored_in_ram + record.usage.stored_on_disk;
    let cap = |record: &Record| Some(record.cap).filter(|&cap| cap != Settings::NO_CAP);
    if args.json {
        let program = |it: &Record| {
            json!({
                "pid": it.pid,
                "state": state(it),
                "vram_bytes": it.usage.vram.0,
                "ram_bytes": it.usage.ram.0,
                "stored_bytes": stored(it).0,
                "disk_bytes": it.usage.stored_on_disk.0,
                "cap_bytes": cap(it).map(|cap| cap.0),
                "command": name(it),
            })
        };
        return Ok(terminal::print_line(json!({"programs": records.iter().map(program).collect::<Value>()}))?);
    }
    if records.is_empty() {
        terminal::note("no wrapped program is using a GPU");
        return Ok(());
    }
    let line = |[pid, state, vram, cap, ram, stored, name]: [String; 7]| {
        format!("{pid:>7}  {state:6}  {vram:>11}  {cap:>11}  {ram:>11}  {stored:>11}  {name}\n")
    };
    let row = |it: &Record| {
        let [vram, ram, stored] = [it.usage.vram, it.usage.ram, stored(it)].map(|size| size.to_string());
        let cap = cap(it).map_or("none".into(), |cap| cap.to_string());
        [it.pid.to_string(), state(it).into(), vram, cap, ram, stored, name(it).escape_debug().to_string()]
    };
    let heading = ["PID", "STATE", "VRAM", "CAP", "RAM", "STORED", "COMMAND"].map(String::from);
    Ok(terminal::print([heading].into_iter().chain(records.iter().map(row)).map(line).collect::<String>())?)
}
