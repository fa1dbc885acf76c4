//! How a step reaches the KV that VRAM has no room for: in place, through a staging buffer, or by the CPU.

use outcore_ops::kv_chunks::SEGMENT_PAGES;
use outcore_ops::layout::SEGMENT;
use outcore_ops::{KvRoute, OffloadedKv, Run};

use crate::Rates;

/// `cpu_rate` is the bytes a second at which the CPU has attended lately, if it has.
pub fn route_kv(kv: &OffloadedKv, rates: &Rates, cpu_rate: Option<f64>) -> KvRoute {
    let by_cpu = if kv.cpu_can_attend { cpu_segments(kv, rates, cpu_rate) } else { Vec::new() };
    // The staging kernel gets about 6% more from PCIe than attention does. That outweighs its extra dispatches where
    // most pages are far and the CPU takes none.
    let cpu_takes_some = by_cpu.iter().flatten().any(|&taken| taken);
    KvRoute { in_place: kv.reads_once && (2 * kv.offloaded_pages <= kv.pages || cpu_takes_some), by_cpu }
}

/// Spreads the CPU's share evenly over the whole segments in RAM, so that it has work in every round.
fn cpu_segments(kv: &OffloadedKv, rates: &Rates, cpu_rate: Option<f64>) -> Vec<Vec<bool>> {
    let suits = |run: &Run, segment: usize| {
        segment < run.start / SEGMENT && run.segment(segment).iter().all(|&page| (kv.is_in_ram)(page))
    };
    let of_run = |run: &Run| (0..run.segments()).map(|segment| suits(run, segment)).collect();
    let mut by_cpu: Vec<Vec<bool>> = kv.runs.iter().map(of_run).collect();
    let suited = by_cpu.iter().flatten().filter(|suits| **suits).count();
    let segment_bytes = SEGMENT_PAGES * kv.layer_bytes;
    let taken = rates.cpu_kv_bytes((suited * segment_bytes) as f64, cpu_rate) as usize / segment_bytes;
    for (index, segment) in by_cpu.iter_mut().flatten().filter(|suits| **suits).enumerate() {
        *segment = (index + 1) * taken / suited > index * taken / suited;
    }
    by_cpu
}

#[cfg(test)]
mod tests {
    use outcore_ops::{Page, Place, SlabOwner};

    use super::*;

    /// The route of one token after 40 segments, of which those from `first_far` on are in RAM.
    fn route(first_far: usize, rates: Rates, reads_once: bool) -> KvRoute {
        let slab = SlabOwner::unique().slab(0);
        let pages: Vec<Page> = (0..=40 * SEGMENT_PAGES).map(|offset| Page::Memory(Place { slab, offset })).collect();
        let first_far = first_far * SEGMENT_PAGES;
        let kv = OffloadedKv {
            runs: &[Run {
                start: 40 * SEGMENT,
                tokens: 1,
                outputs: 1,
                tentative: 0,
                mask: Default::default(),
                capture: None,
                draws: &[],
                pages: &pages,
                state: &[],
            }],
            is_in_ram: &|page| page.place().is_some_and(|place| place.offset >= first_far),
            pages: pages.len(),
            offloaded_pages: pages.len() - first_far,
            layer_bytes: 1 << 16,
            reads_once,
            cpu_can_attend: true,
        };
        route_kv(&kv, &rates, Some(30e9))
    }

    #[test]
    fn mostly_far_kv_is_staged_unless_the_cpu_takes_some() {
        let alone = Rates { link: Some(10e9), ..Rates::default() };
        assert!(route(30, alone, true).in_place);
        assert!(!route(30, alone, false).in_place && !route(8, alone, true).in_place);

        // The CPU is three times as fast as PCIe, so it takes three of each four far segments.
        let KvRoute { in_place, by_cpu } = route(8, Rates { together: Some([10e9, 30e9]), ..alone }, true);
        assert!(in_place);
        assert_eq!(by_cpu, [[vec![false; 8], [false, true, true, true].repeat(8), vec![false]].concat()]);
    }
}
