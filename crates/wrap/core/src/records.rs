//! What each wrapped process holds, in a file named after it.
//!
//! A process keeps its record locked, so one that is not locked is stale. The lock is of the kind that a fork does not
//! inherit, and that its owner loses by closing the file anywhere: so a process never opens its own record twice.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Add;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process;

use outcore_system::{self as system, Bytes};
use rustix::fs::FlockOperation;
use rustix::process::{Flock, FlockType, fcntl_getlk};

use crate::Settings;
use crate::settings::numbers;

const CAP_ENDING: &str = ".cap";
/// The ending of a record's name. Its number is the version of the records and of the requests, both of
/// which end with their process.
const ENDING: &str = ".record-1";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub vram: Bytes,
    /// The RAM that stands in for VRAM.
    pub ram: Bytes,
    /// The snapshots in RAM.
    pub stored_in_ram: Bytes,
    pub stored_on_disk: Bytes,
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            vram: self.vram + other.vram,
            ram: self.ram + other.ram,
            stored_in_ram: self.stored_in_ram + other.stored_in_ram,
            stored_on_disk: self.stored_on_disk + other.stored_on_disk,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub pid: u32,
    pub family: u32,
    pub asleep: bool,
    pub cap: Bytes,
    pub usage: Usage,
}

/// One user's records and sockets, which nobody else can reach.
pub struct RecordFolder(File);

impl RecordFolder {
    pub fn open(path: &Path) -> io::Result<Self> {
        system::private_folder(path)?;
        Ok(Self(File::open(path)?))
    }

    /// The path of a file in the folder. It is short whatever the folder's own path, as a socket's must be.
    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }

    fn record(&self, pid: u32) -> PathBuf {
        self.path(&format!("{pid}{ENDING}"))
    }

    pub(crate) fn socket(&self, pid: u32) -> PathBuf {
        self.path(&format!("{pid}.socket"))
    }

    /// Deletes a process's record and socket.
    pub fn remove(&self, pid: u32) {
        for path in [self.socket(pid), self.record(pid)] {
            fs::remove_file(path).ok();
        }
    }

    /// The cap for a process that joins the family now. It is kept for as long as the family may live.
    pub fn cap(&self, family: u32) -> Option<Bytes> {
        fs::read_to_string(self.path(&format!("{family}{CAP_ENDING}"))).ok()?.parse().ok()
    }

    pub fn set_cap(&self, family: u32, cap: Option<Bytes>) -> io::Result<()> {
        let path = self.path(&format!("{family}{CAP_ENDING}"));
        let records = self.records();
        for entry in fs::read_dir(self.path(""))?.flatten() {
            let of = entry.file_name().to_str().and_then(|name| name.strip_suffix(CAP_ENDING)?.parse::<u32>().ok());
            let lives = |of| Path::new(&format!("/proc/{of}")).exists() || records.iter().any(|it| it.family == of);
            if of.is_some_and(|of| !lives(of) || of == family && cap.is_none()) {
                fs::remove_file(entry.path()).ok();
            }
        }
        let draft = self.path(&format!("{}.new", process::id()));
        cap.map_or(Ok(()), |cap| fs::write(&draft, cap.0.to_string()).and_then(|()| fs::rename(&draft, path)))
    }

    /// The records of all other processes. Stale records are removed.
    pub fn records(&self) -> Vec<Record> {
        let read = |entry: fs::DirEntry| {
            let pid = entry.file_name().to_str()?.strip_suffix(ENDING)?.parse().ok()?;
            let mut file = (pid != process::id()).then(|| File::open(entry.path()))?.ok()?;
            if fcntl_getlk(&file, &Flock::from(FlockType::WriteLock)).ok()?.is_none() {
                self.remove(pid);
                return None;
            }
            let mut text = String::new();
            file.read_to_string(&mut text).ok()?;
            let [family, asleep, sizes @ ..] = numbers::<7>(&text)?;
            let [cap, vram, ram, stored_in_ram, stored_on_disk] = sizes.map(Bytes);
            let usage = Usage { vram, ram, stored_in_ram, stored_on_disk };
            Some(Record { pid, family: family as u32, asleep: asleep == 1, cap, usage })
        };
        let entries = fs::read_dir(self.path("")).into_iter().flatten().flatten();
        let mut records: Vec<Record> = entries.filter_map(read).collect();
        records.sort_by_key(|record| record.pid);
        records
    }
}

/// This process's record, beside its family's.
pub struct Member {
    folder: RecordFolder,
    file: File,
    family: u32,
}

impl Member {
    pub fn join(settings: &Settings) -> io::Result<Self> {
        let folder = RecordFolder::open(&settings.records)?;
        // It gets its name once it is locked.
        let draft = folder.path(&format!("{}.new", process::id()));
        let file = system::private_file().create(true).truncate(true).open(&draft)?;
        rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive)?;
        fs::rename(draft, folder.record(process::id()))?;
        Ok(Self { folder, file, family: settings.family })
    }

    pub fn publish(&self, asleep: bool, cap: Bytes, usage: Usage) {
        let sizes = [cap, usage.vram, usage.ram, usage.stored_in_ram, usage.stored_on_disk];
        // Each has one length, so it replaces the last in one write that needs no new space.
        let sizes = sizes.map(|size| format!("{:20}", size.0)).join(" ");
        system::write_at(&self.file, 0, format!("{} {} {sizes}\n", self.family, u8::from(asleep)).as_bytes()).ok();
    }

    /// What the other processes of the family hold.
    pub fn family(&self) -> Usage {
        let relatives = self.folder.records().into_iter().filter(|record| record.family == self.family);
        relatives.map(|record| record.usage).fold(Usage::default(), Add::add)
    }
}
