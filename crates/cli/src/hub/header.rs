//! Where the header of a file of weights ends, so that it can be fetched without them.
//!
//! Nothing is judged here. At anything odd the walk just stops, and the model's reader says what is wrong.

use anyhow::Result;

/// The most that the model's reader accepts.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const SHORTEST_READ: u64 = 16 << 10;
const LONGEST_READ: u64 = 4 << 20;
const GGUF_STRING: u64 = 8;
const GGUF_ARRAY: u64 = 9;

/// Appends to the start of a file what it lacks of so many bytes.
pub type Extend<'a> = &'a mut dyn FnMut(&mut Vec<u8>, u64) -> Result<()>;

/// The start of a GGUF or safetensors file of `size`, with all of its header.
pub fn read(size: u64, extend: Extend) -> Result<Vec<u8>> {
    let mut walk = Walk { bytes: Vec::new(), position: 0, size, extend, error: None };
    let _: Option<()> = walk.header();
    walk.error.map_or(Ok(walk.bytes), Err)
}

/// Each step gives `None` where the walk cannot go on.
struct Walk<'a> {
    bytes: Vec<u8>,
    position: u64,
    size: u64,
    extend: Extend<'a>,
    error: Option<anyhow::Error>,
}

impl Walk<'_> {
    fn header(&mut self) -> Option<()> {
        let start = self.number(8)?;
        if self.bytes.starts_with(b"GGUF") {
            return self.gguf(start >> 32);
        }
        // A safetensors file starts with the length of its header.
        self.skip(start)
    }

    fn gguf(&mut self, version: u64) -> Option<()> {
        if !(2..=3).contains(&version) {
            return None;
        }
        let tensors = self.number(8)?;
        for _ in 0..self.number(8)? {
            self.string()?;
            let kind = self.number(4)?;
            self.value(kind)?;
        }
        for _ in 0..tensors {
            self.string()?;
            let dimensions = self.number(4)?;
            // The shape, the type and the offset.
            self.skip(8 * dimensions + 4 + 8)?;
        }
        Some(())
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
            GGUF_STRING => (0..count).try_for_each(|_| self.string()),
            _ => None,
        }
    }

    fn string(&mut self) -> Option<()> {
        let length = self.number(8)?;
        self.skip(length)
    }

    fn number(&mut self, bytes: u64) -> Option<u64> {
        let start = self.position as usize;
        self.skip(bytes)?;
        Some(self.bytes[start..self.position as usize].iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn skip(&mut self, bytes: u64) -> Option<()> {
        self.position = self.position.checked_add(bytes).filter(|&end| end <= self.size.min(MAX_HEADER_BYTES))?;
        let held = self.bytes.len() as u64;
        if self.position > held {
            let end = self.position.max(held + held.clamp(SHORTEST_READ, LONGEST_READ)).min(self.size);
            self.error = (self.extend)(&mut self.bytes, end).err();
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
        fn any_header_gives_a_start_of_its_file(rest in vec(prop_oneof![8 => Just(0), 2 => 0..13_u8, 1 => any::<u8>()], 0..200)) {
            let file = [b"GGUF\x03\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0", &rest[..]].concat();
            let start = super::read(file.len() as u64, &mut |held, end| {
                *held = file[..end as usize].to_vec();
                Ok(())
            });
            prop_assert!(file.starts_with(&start.unwrap()));
        }
    }
}
