//! The file of messages that the user has typed in chats. Each line is one message as a JSON string, oldest first.
//!
//! A writer holds a lock, reads the file again and replaces it by a rename. So chats lose none of each other's
//! messages, and a reader needs no lock.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use outcore_system as system;

pub const MAX_MESSAGES: usize = 1000;
const MAX_FILE_BYTES: usize = 256 << 10;
/// A longer line is left out, so that one paste cannot push out all the others.
const MAX_LINE_BYTES: usize = MAX_FILE_BYTES / 8;
const FILE: &str = "history.jsonl";
const POLL: Duration = Duration::from_millis(5);

pub struct HistoryFile {
    folder: PathBuf,
    /// How long to wait for the lock, which a suspended chat may hold for ever.
    patience: Duration,
}

impl HistoryFile {
    pub fn of_user() -> io::Result<Self> {
        let state = system::state_folder().ok_or_else(|| io::Error::other("there is no home folder"))?;
        Ok(Self { folder: state.join("chat"), patience: Duration::from_secs(2) })
    }

    /// The saved messages, oldest first.
    pub fn messages(&self) -> io::Result<Vec<String>> {
        self.in_folder(|| self.read())
    }

    /// Saves a message, unless it repeats the last or is too long. The oldest messages make room for it.
    pub fn add(&self, message: &str) -> io::Result<()> {
        let line = as_line(message);
        if line.len() > MAX_LINE_BYTES {
            return Ok(());
        }
        self.in_folder(|| {
            let _lock = self.lock()?;
            let mut lines: Vec<String> = self.read()?.iter().map(|message| as_line(message)).collect();
            if lines.last() == Some(&line) {
                return Ok(());
            }
            lines.push(line);
            let mut bytes = 0;
            let fits = |line: &&String| {
                bytes += line.len();
                bytes <= MAX_FILE_BYTES
            };
            let kept = lines.iter().rev().take(MAX_MESSAGES).take_while(fits).count();
            self.replace(&lines[lines.len() - kept..].concat())
        })
    }

    /// Does `work` once the folder is there and private, and names the folder in any error.
    fn in_folder<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let result = system::private_folder(&self.folder).and_then(|()| work());
        result.map_err(|error| io::Error::other(format!("{}: {error}", self.folder.display())))
    }

    /// Skips the lines that are damaged.
    fn read(&self) -> io::Result<Vec<String>> {
        let mut bytes = Vec::new();
        match system::retry_while_busy(|| File::open(self.folder.join(FILE))) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            file => file?.take(MAX_FILE_BYTES as u64).read_to_end(&mut bytes)?,
        };
        Ok(bytes.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect())
    }

    fn lock(&self) -> io::Result<File> {
        let file = system::private_file().create(true).open(self.folder.join("lock"))?;
        let started = Instant::now();
        loop {
            match system::try_lock(&file) {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) if started.elapsed() < self.patience => thread::sleep(POLL),
                Err(TryLockError::WouldBlock) => return Err(io::Error::other("another chat keeps it locked")),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    fn replace(&self, text: &str) -> io::Result<()> {
        let draft = self.folder.join("history.new");
        system::private_file().create(true).truncate(true).open(&draft)?.write_all(text.as_bytes())?;
        system::retry_while_busy(|| fs::rename(&draft, self.folder.join(FILE)))
    }
}

fn as_line(message: &str) -> String {
    format!("{}\n", serde_json::Value::from(message))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tempfile::TempDir;

    use super::*;

    fn history(folder: &TempDir) -> HistoryFile {
        HistoryFile { folder: folder.path().into(), patience: Duration::MAX }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_messages_come_back_in_order_without_repeats(
            mut messages in prop::collection::vec("a|[\n\r\"\\\\\x00\x1b潮]{1,4}|.{1,8}", 1..6)
        ) {
            let folder = TempDir::new().unwrap();
            messages.iter().for_each(|message| history(&folder).add(message).unwrap());
            messages.dedup();
            prop_assert_eq!(history(&folder).messages().unwrap(), messages);
        }
    }

    #[test]
    fn the_oldest_messages_make_room_and_a_very_long_one_is_left_out() {
        let folder = TempDir::new().unwrap();
        let history = history(&folder);
        let numbers: Vec<String> = (0..=1000).map(|number| number.to_string()).collect();
        history.replace(&numbers[..1000].iter().map(|number| as_line(number)).collect::<String>()).unwrap();
        history.add("1000").unwrap();
        history.add(&"x".repeat(32 << 10)).unwrap();
        assert_eq!(history.messages().unwrap(), numbers[1..]);

        let long: Vec<String> = numbers[..10].iter().map(|digit| digit.repeat(30 << 10)).collect();
        long.iter().for_each(|message| history.add(message).unwrap());
        assert!(history.messages().unwrap() == long[2..]);
    }

    #[test]
    fn writers_at_once_lose_nothing() {
        let folder = TempDir::new().unwrap();
        let messages = |writer: char| (0..12).map(move |number| format!("{writer}{number}"));
        thread::scope(|scope| {
            for writer in ['a', 'b', 'c'] {
                let history = history(&folder);
                scope.spawn(move || messages(writer).for_each(|message| history.add(&message).unwrap()));
            }
        });
        let saved = history(&folder).messages().unwrap();
        for writer in ['a', 'b', 'c'] {
            assert!(saved.iter().filter(|it| it.starts_with(writer)).cloned().eq(messages(writer)), "{saved:?}");
        }
    }

    #[test]
    fn a_damaged_line_costs_only_itself_and_a_held_lock_stops_only_writers() {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join(FILE), b"\"one\"\n\xff\0\n\"two\"\n\"cut").unwrap();
        let history = HistoryFile { patience: Duration::ZERO, ..history(&folder) };
        history.add("three").unwrap();
        let _lock = HistoryFile { folder: folder.path().into(), patience: Duration::MAX }.lock().unwrap();
        assert!(history.add("four").unwrap_err().to_string().contains("locked"));
        assert_eq!(history.messages().unwrap(), ["one", "two", "three"]);
    }
}
