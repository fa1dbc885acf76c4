//! The hash of digests, cached pages and saved states.

use twox_hash::XxHash3_128;

/// XXH3-128.
pub(crate) fn checksum(parts: &[&[u8]]) -> [u8; 16] {
    let mut hasher = XxHash3_128::new();
    parts.iter().for_each(|part| hasher.write(part));
    hasher.finish_128().to_le_bytes()
}
