//! What `outcore wrap` tells the hooks, through the environment that a program and its children inherit.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use outcore_system::Bytes;

const NUMBERS: &str = "OUTCORE_WRAPPED";
const RECORDS: &str = "OUTCORE_WRAPPED_RECORDS";
const SNAPSHOTS: &str = "OUTCORE_WRAPPED_SNAPSHOTS";

#[derive(Clone, Debug)]
pub struct Settings {
    /// The id of the process that `wrap` became. All of its descendants share the budgets.
    pub family: u32,
    /// [`Self::NO_CAP`] leaves only the card's limit.
    pub vram: Bytes,
    pub ram: Bytes,
    pub disk: Bytes,
    pub headroom: Bytes,
    /// The machine's available RAM never goes below this on the program's behalf.
    pub floor: Bytes,
    pub idle_sleep: Option<Duration>,
    pub records: PathBuf,
    pub snapshots: PathBuf,
}

impl Settings {
    pub const NO_CAP: Bytes = Bytes(1 << 60);

    pub fn variables(&self) -> [(&'static str, OsString); 3] {
        let Self { family, vram, ram, disk, headroom, floor, idle_sleep, records, snapshots } = self;
        let idle = idle_sleep.map_or(0, |time| time.as_millis());
        let numbers = format!("{family} {} {} {} {} {} {idle}", vram.0, ram.0, disk.0, headroom.0, floor.0);
        [(NUMBERS, numbers.into()), (RECORDS, records.into()), (SNAPSHOTS, snapshots.into())]
    }

    /// None outside `outcore wrap`.
    pub fn inherited() -> Option<Self> {
        let [family, sizes @ .., idle] = numbers::<7>(&env::var(NUMBERS).ok()?)?;
        let [vram, ram, disk, headroom, floor] = sizes.map(Bytes);
        let records = env::var_os(RECORDS)?.into();
        let snapshots = env::var_os(SNAPSHOTS)?.into();
        let idle_sleep = (idle > 0).then(|| Duration::from_millis(idle));
        Some(Self { family: family as u32, vram, ram, disk, headroom, floor, idle_sleep, records, snapshots })
    }

    /// The size that a program sees of a card that has `real`, at its start.
    pub fn card_size(&self, real: Bytes) -> Bytes {
        self.card_size_under(self.vram, real)
    }

    pub fn card_size_under(&self, cap: Bytes, real: Bytes) -> Bytes {
        cap.min(real.saturating_sub(self.headroom)) + self.ram
    }
}

pub(crate) fn numbers<const COUNT: usize>(text: &str) -> Option<[u64; COUNT]> {
    text.split_whitespace().map(|word| word.parse().ok()).collect::<Option<Vec<u64>>>()?.try_into().ok()
}
