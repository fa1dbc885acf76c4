//! Where the header of a file of weights ends, so that it can be fetched without them.
//!
//! Nothing is judged here. At anything odd the reading just stops, and the model's reader says what is wrong.

use std::ops::Range;

use anyhow::Result;

/// The most that the model's reader accepts.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const SHORTEST_READ: u64 = 16 << 10;
const LONGEST_READ: u64 = 4 << 20;
/// Room for one F32 for each pair of the largest head.
const MAX_DIVISORS_BYTES: u64 = 8 << 10;
const GGUF_ALIGNMENT: u64 = 32;
const GGUF_U32: u64 = 4;
const GGUF_STRING: u64 = 8;
const GGUF_ARRAY: u64 = 9;

/// Gives a range of the file.
pub type Fetch<'a> = &'a dyn Fn(Range<u64>) -> Result<Vec<u8>>;

pub struct Header {
    /// The start of the file, with all of its header.
    pub bytes: Vec<u8>,
    /// Where the divisors of RoPE's frequencies are. They are a setting that GGUF stores as a tensor, so loading checks
    /// their values.
    pub rope_divisors: Option<Range<u64>>,
}

/// Reads the header of a GGUF or safetensors file of `size`.
pub fn read(size: u64, fetch: Fetch) -> Result<Header> {
    let mut cursor = Cursor { bytes: Vec::new(), position: 0, size, fetch, error: None };
    let rope_divisors = cursor.header();
    cursor.error.map_or(Ok(Header { bytes: cursor.bytes, rope_divisors }), Err)
}

/// Each step gives `None` where the reading cannot go on.
struct Cursor<'a> {
    bytes: Vec<u8>,
    position: u64,
    size: u64,
    fetch: Fetch<'a>,
    error: Option<anyhow::Error>,
}

impl Cursor<'_> {
    /// Gives [`Header::rope_divisors`].
    fn header(&mut self) -> Option<Range<u64>> {
        let start = self.number(8)?;
        if self.bytes.starts_with(b"GGUF") {
            return self.gguf(start >> 32);
        }
        // A safetensors file starts with the length of its header.
        self.skip(start).and(None)
    }

    fn gguf(&mut self, version: u64) -> Option<Range<u64>> {
        if !(2..=3).contains(&version) {
            return None;
        }
        let tensors = self.number(8)?;
        let mut alignment = GGUF_ALIGNMENT;
        for _ in 0..self.number(8)? {
            let is_alignment = self.string()? == b"general.alignment";
            match self.number(4)? {
                GGUF_U32 if is_alignment => alignment = self.number(4)?,
                kind => self.value(kind)?,
            }
        }
        let mut divisors_offset = None;
        for _ in 0..tensors {
            let is_divisors = self.string()? == b"rope_freqs.weight";
            let dimensions = self.number(4)?;
            // The shape and the type.
            self.skip(8 * dimensions + 4)?;
            let offset = self.number(8)?;
            divisors_offset = is_divisors.then_some(offset).or(divisors_offset);
        }
        let start = self.position.checked_next_multiple_of(alignment)?.checked_add(divisors_offset?)?;
        (start < self.size).then(|| start..self.size.min(start.saturating_add(MAX_DIVISORS_BYTES)))
    }

    fn value(&mut self, kind: u64) -> Option<()> {
        if kind != GGUF_ARRAY {
            return self.items(kind, 1);
        }
        let item_kind = self.number(4)?;
        let count = self.number(8)?;
        self.items(item_kind, count)
    }

    fn items(&mut self, kind: u64, count: u64) -> Option<()> {
        match kind {
            0 | 1 | 7 => self.skip(count),
            2 | 3 => self.skip(count.checked_mul(2)?),
            4..=6 => self.skip(count.checked_mul(4)?),
            10..=12 => self.skip(count.checked_mul(8)?),
            GGUF_STRING => (0..count).try_for_each(|_| self.string().map(drop)),
            _ => None,
        }
    }

    fn string(&mut self) -> Option<&[u8]> {
        let length = self.number(8)?;
        self.take(length)
    }

    fn number(&mut self, bytes: u64) -> Option<u64> {
        Some(self.take(bytes)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn take(&mut self, bytes: u64) -> Option<&[u8]> {
        let start = self.position as usize;
        self.skip(bytes)?;
        Some(&self.bytes[start..self.position as usize])
    }

    fn skip(&mut self, bytes: u64) -> Option<()> {
        self.position = self.position.checked_add(bytes).filter(|&end| end <= self.size.min(MAX_HEADER_BYTES))?;
        let held = self.bytes.len() as u64;
        if self.position > held {
            let end = self.position.max(held + held.clamp(SHORTEST_READ, LONGEST_READ)).min(self.size);
            self.error = (self.fetch)(held..end).map(|more| self.bytes.extend(more)).err();
        }
        self.error.is_none().then_some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_header_gives_a_start_of_its_file(
            rest in vec(prop_oneof![8 => Just(0), 2 => 0..13_u8, 1 => any::<u8>()], 0..200),
        ) {
            let file = [b"GGUF\x03\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0", &rest[..]].concat();
            let fetch = |range: std::ops::Range<u64>| Ok(file[range.start as usize..range.end as usize].to_vec());
            prop_assert!(file.starts_with(&super::read(file.len() as u64, &fetch).unwrap().bytes));
        }
    }
}
