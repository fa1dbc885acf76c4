//! What the other crates rely on in files, on every system.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::thread;
use std::time::{Duration, SystemTime};

use outcore_system as system;

const SECTOR: usize = 4096;

#[repr(align(4096))]
struct Sectors([u8; 2 * SECTOR]);

#[test]
fn threads_read_a_renamed_file_directly_up_to_its_end() {
    // Unlike the temporary folder, this one is on a disk.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join("weights 重み");
    let bytes: Vec<u8> = (0..64 * SECTOR + 100).map(|index| (index % 251) as u8).collect();
    fs::write(&path, &bytes).unwrap();
    let file = system::open_watched(&path).unwrap();
    let direct = system::reopen_direct(&file).unwrap();
    fs::rename(&path, folder.path().join("renamed")).unwrap();
    let read_all = || {
        let mut out = Sectors([0; _]);
        for offset in (0..=65).map(|sector| sector * SECTOR) {
            let count = system::read_some_at(&direct, offset as u64, &mut out.0).unwrap();
            let rest = bytes.get(offset..).unwrap_or_default();
            assert!(out.0[..count] == rest[..rest.len().min(2 * SECTOR)], "at {offset}");
        }
    };
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(read_all)));
    let past_the_end = system::read_at(&file, bytes.len() as u64 - 1, &mut [0; 2]);
    assert_eq!(past_the_end.unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

#[test]
fn offsets_pass_4_gib_and_holes_read_as_zeros() {
    let folder = tempfile::tempdir().unwrap();
    let file = system::for_threads(system::private_file().create(true)).open(folder.path().join("holes")).unwrap();
    system::allow_holes(&file);
    system::write_at(&file, 5 << 30, b"far").unwrap();
    system::write_at(&file, 1 << 30, b"near").unwrap();
    let mut found = [1; 4];
    system::read_at(&file, (5 << 30) - 1, &mut found).unwrap();
    assert_eq!(&found, b"\0far");
}

#[test]
fn a_lock_keeps_out_other_locks_until_its_file_is_closed() {
    let named = tempfile::NamedTempFile::new().unwrap();
    let [holder, other, third] = [(); 3].map(|()| system::private_file().open(&named).unwrap());
    system::try_lock(&holder).unwrap();
    assert!(matches!(system::try_lock_shared(&other), Err(TryLockError::WouldBlock)));
    drop(holder);
    system::try_lock_shared(&other).unwrap();
    assert!(matches!(system::try_lock(&third), Err(TryLockError::WouldBlock)));
    system::try_lock_shared(&third).unwrap();
}

#[test]
fn a_stamp_counts_from_1970_and_a_touch_brings_it_to_now() {
    let named = tempfile::NamedTempFile::new().unwrap();
    named.as_file().set_len(7).unwrap();
    named.as_file().set_modified(SystemTime::UNIX_EPOCH + Duration::new(1_000_000_000, 500)).unwrap();
    let stamp = || system::file_stamp(&File::open(&named).unwrap()).unwrap();
    assert_eq!((stamp().len, stamp().written), (7, [1_000_000_000, 500]));
    system::touch(named.path()).unwrap();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    assert!([stamp().written, stamp().changed].iter().all(|[seconds, _]| seconds.abs_diff(now) < 60));
}

#[test]
fn a_private_folder_may_be_deep_and_need_not_exist_to_have_free_space() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("a".repeat(150)).join("ü".repeat(120));
    assert!(system::free_space(&folder).unwrap().0 > 0);
    for _ in 0..2 {
        system::private_folder(&folder).unwrap();
        system::private_file().create(true).open(folder.join("file")).unwrap();
    }
    assert!(system::private_folder(&folder.join("file")).is_err());
}

#[test]
fn a_name_cannot_leave_its_folder() {
    assert_eq!(["", ".", "..", "a/b", "a\0"].map(system::is_file_name), [false; 5]);
    assert!(system::is_file_name("..a b.模型"));
}

#[cfg(windows)]
#[test]
fn a_watched_file_takes_no_writer_and_a_busy_one_is_waited_for() {
    use std::os::windows::fs::OpenOptionsExt;

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    fs::write(&path, "bytes").unwrap();
    let watched = system::open_watched(&path).unwrap();
    assert!(fs::write(&path, "other").is_err());
    drop(watched);

    let mut scanner = File::options().read(true).share_mode(0).open(&path).ok();
    let mut attempts = 0;
    let remove = || {
        attempts += 1;
        fs::remove_file(&path).inspect_err(|_| scanner = None)
    };
    system::retry_while_busy(remove).unwrap();
    assert_eq!((attempts, path.exists()), (2, false));
}
