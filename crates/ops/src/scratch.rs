//! Lays buffers with known lifetimes into one extent, so that those which never live together share bytes.

use std::ops::{Range, RangeInclusive};

use crate::Place;

pub struct Buffer {
    pub bytes: usize,
    /// From the operation that writes it to the last that reads it.
    pub life: RangeInclusive<usize>,
}

/// Returns each buffer's offset, a multiple of the granule, and the bytes that they take together.
pub fn pack(buffers: &[Buffer]) -> (Vec<usize>, usize) {
    let mut order: Vec<usize> = (0..buffers.len()).collect();
    order.sort_by_key(|&index| (*buffers[index].life.start(), std::cmp::Reverse(buffers[index].bytes)));
    let mut offsets = vec![0; buffers.len()];
    let mut total = 0;
    let mut live: Vec<(Range<usize>, usize)> = Vec::new(); // bytes and last use, by offset
    for index in order {
        let Buffer { bytes, life } = &buffers[index];
        let bytes = bytes.next_multiple_of(Place::GRANULE);
        live.retain(|(_, last)| last >= life.start());
        let mut offset = 0;
        let mut slot = 0;
        while let Some((taken, _)) = live.get(slot).filter(|(taken, _)| taken.start < offset + bytes) {
            offset = taken.end;
            slot += 1;
        }
        live.insert(slot, (offset..offset + bytes, *life.end()));
        offsets[index] = offset;
        total = total.max(offset + bytes);
    }
    (offsets, total)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Random;

    #[test]
    fn buffers_that_live_together_never_overlap() {
        let mut random = Random(1);
        for _ in 0..200 {
            let buffers: Vec<Buffer> = (0..30)
                .map(|_| {
                    let first = random.below(20);
                    Buffer { bytes: random.below(4) * random.below(900), life: first..=first + random.below(6) }
                })
                .collect();
            let (offsets, total) = pack(&buffers);
            for (i, a) in buffers.iter().enumerate() {
                assert!(offsets[i] + a.bytes <= total);
                for (j, b) in buffers[..i].iter().enumerate() {
                    let together = a.life.start() <= b.life.end() && b.life.start() <= a.life.end();
                    let shared = offsets[i].max(offsets[j]) < (offsets[i] + a.bytes).min(offsets[j] + b.bytes);
                    assert!(!(together && shared));
                }
            }
        }
    }

    #[test]
    fn a_chain_takes_two_buffers() {
        let chain: Vec<Buffer> = (0..9).map(|i| Buffer { bytes: 512, life: i..=i + 1 }).collect();
        assert_eq!(pack(&chain).1, 1024);
    }
}
