//! The servers that this user runs: a record of each, and the way to the background.
//!
//! A record is a file that holds a server's process id, and then the seconds for which it drains. Its name has the
//! address and the id, since a new server may have the address while the last one is still ending. The server keeps it
//! locked, so a record that can be locked is stale, and its id is never signalled.

use std::env;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use outcore_system as system;

use crate::terminal;

/// Tells a process that it is the one to be left running.
const DETACHED: &str = "OUTCORE_IS_DETACHED";
const ENDING: &str = ".pid";
/// Stands for a colon where a file's name can have none.
const COLON: &str = "_";
/// How long a server may take to end its step and save its cache, once it has drained.
const SAVING_TIME: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(10);

fn folder() -> Result<PathBuf> {
    let folder = system::state_folder();
    folder.context("there is no home folder for the record of a server\n  set XDG_STATE_HOME")
}

fn create(name: String, options: &fs::OpenOptions) -> Result<(File, PathBuf)> {
    let folder = folder()?;
    let path = folder.join(name);
    let file = fs::create_dir_all(&folder).and_then(|()| options.open(&path));
    Ok((file.map_err(|error| anyhow!("cannot write {}: {error}\n  set XDG_STATE_HOME", path.display()))?, path))
}

/// This process's own record, which ends with it.
pub struct Record {
    _file: File,
    path: PathBuf,
}

impl Record {
    pub fn new(address: SocketAddr, drain: Duration) -> Result<Self> {
        let pid = std::process::id();
        // It gets its name once it is whole and locked.
        let (mut file, draft) = create(format!("{pid}.new"), File::options().write(true).create(true).truncate(true))?;
        let name = format!("{address}+{pid}{ENDING}");
        let path = draft.with_file_name(if system::is_file_name(&name) { name } else { name.replace(':', COLON) });
        system::try_lock(&file)?;
        write!(file, "{pid}\n{}", drain.as_secs())?;
        system::retry_while_busy(|| fs::rename(&draft, &path))?;
        Ok(Self { _file: file, path })
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}

pub struct Running {
    pub address: SocketAddr,
    pub pid: u32,
    drain: Duration,
    record: File,
}

pub fn running() -> Result<Vec<Running>> {
    let read = |entry: fs::DirEntry| {
        let address =
            entry.file_name().to_str()?.strip_suffix(ENDING)?.split('+').next()?.replace(COLON, ":").parse().ok()?;
        let record = File::open(entry.path()).ok()?;
        if has_ended(&record).ok()? {
            fs::remove_file(entry.path()).ok();
            return None;
        }
        let text = io::read_to_string(&record).ok()?;
        let mut lines = text.lines();
        let pid = lines.next()?.parse().ok().filter(|&pid| pid > 0)?;
        let drain = Duration::from_secs(lines.next().and_then(|seconds| seconds.parse().ok()).unwrap_or_default());
        Some(Running { address, pid, drain, record })
    };
    let mut servers: Vec<Running> = fs::read_dir(folder()?).into_iter().flatten().flatten().filter_map(read).collect();
    servers.sort_by_key(|server| server.address);
    Ok(servers)
}

fn has_ended(record: &File) -> io::Result<bool> {
    match system::try_lock_shared(record) {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

impl Running {
    /// Returns when it has finished its requests and given back its port and its memory.
    pub fn stop(&self) -> io::Result<()> {
        if let Err(error) = system::ask_to_end(self.pid)
            && !has_ended(&self.record)?
        {
            return Err(error);
        }
        let asked = Instant::now();
        let patience = self.drain.saturating_add(SAVING_TIME);
        while !has_ended(&self.record)? {
            if asked.elapsed() > patience {
                return Err(io::Error::other(format!(
                    "it still runs {} s after it was asked to end",
                    patience.as_secs()
                )));
            }
            std::thread::sleep(POLL);
        }
        Ok(())
    }
}

pub fn is_detached() -> bool {
    env::var_os(DETACHED).is_some()
}

/// Runs this command again, with its notes in a log, until it prints its line. Returns that, and the log.
pub fn detach(port: u16) -> Result<(String, PathBuf)> {
    let name = if port == 0 { format!("serve-{}.log", std::process::id()) } else { format!("serve-{port}.log") };
    let (log, path) = create(name, File::options().append(true).create(true))?;
    let mut notes = File::open(&path)?;
    io::Seek::seek(&mut notes, io::SeekFrom::End(0))?;
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(DETACHED, "1").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
    let mut child = system::spawn_lasting(&mut command)
        .map_err(|error| anyhow!("cannot start the server: {error}\n  leave out --detach"))?;
    let spinner = terminal::spinner("Loading");
    let line = BufReader::new(child.stdout.take().expect("it is piped")).lines().next().transpose()?;
    let status = line.is_none().then(|| child.wait()).transpose()?;
    drop(spinner);
    io::copy(&mut notes, &mut io::stderr())?;
    match (line, status.and_then(|status| status.code())) {
        (Some(line), _) => Ok((line, path)),
        // It has said why.
        (None, Some(code @ 1..)) => std::process::exit(code),
        (None, _) => bail!("the server ended before it was ready\n  see {}, or leave out --detach", path.display()),
    }
}
