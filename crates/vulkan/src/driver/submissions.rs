//! Cuts work into submissions that end before a driver's watchdog would reset the GPU.

use outcore_ops::Move;

use crate::dispatch::{Dispatch, DispatchGroup, Work};

/// The most bytes that one submission takes over PCIe. One lane of PCIe 3 moves them in 1.3 s.
const SUBMISSION_BYTES: u64 = 1 << 30;
/// The workgroups that every device allows along one side of a dispatch.
const MAX_GROUPS: usize = 65535;

pub enum Command<'a> {
    /// Some of a dispatch's workgroups along y: the first, and how many.
    Dispatch { dispatch: &'a Dispatch, first: usize, height: usize },
    /// The end of the dispatch group with this index.
    Barrier(usize),
}

/// Cuts the dispatch groups into submissions of bounded work, which also end where the host has work.
pub fn submissions(dispatch_groups: &[DispatchGroup], multiply_adds: u64) -> Vec<Vec<Command<'_>>> {
    let most = Work { multiply_adds, pcie_bytes: SUBMISSION_BYTES };
    let overflows = |work: Work, added: Work| work != Work::NONE && (work + added).exceeds(most);
    let mut submissions = Vec::new();
    let mut current = Vec::new();
    let mut work = Work::NONE;
    for (index, group) in dispatch_groups.iter().enumerate() {
        // Dispatches overlap only within a submission.
        if overflows(work, group.dispatches.iter().map(|dispatch| dispatch.work).sum()) {
            submissions.push(std::mem::take(&mut current));
            work = Work::NONE;
        }
        for dispatch in &group.dispatches {
            let height = dispatch.workgroups[1];
            let row_work = dispatch.work.part(height);
            let slices = height.div_ceil(row_work.times_in(most).clamp(1, MAX_GROUPS as u64) as usize);
            for slice in 0..slices {
                let first = height * slice / slices;
                let end = height * (slice + 1) / slices;
                let added = row_work * (end - first);
                if overflows(work, added) {
                    submissions.push(std::mem::take(&mut current));
                    work = Work::NONE;
                }
                work = work + added;
                current.push(Command::Dispatch { dispatch, first, height: end - first });
            }
        }
        current.push(Command::Barrier(index));
        if !group.host_actions.is_empty() {
            submissions.push(std::mem::take(&mut current));
            work = Work::NONE;
        }
    }
    submissions.push(current);
    submissions
}

/// Cuts moves into submissions of bounded bytes, of which there is at least one.
pub fn copy_submissions(moves: &[Move]) -> Vec<Vec<Move>> {
    let most = SUBMISSION_BYTES as usize;
    let mut submissions = Vec::new();
    let mut current = Vec::new();
    let mut room = most;
    for &Move { from, to, bytes } in moves {
        for start in (0..bytes).step_by(most) {
            let piece = Move { from: from.after(start), to: to.after(start), bytes: most.min(bytes - start) };
            if piece.bytes > room {
                submissions.push(std::mem::take(&mut current));
                room = most;
            }
            room -= piece.bytes;
            current.push(piece);
        }
    }
    submissions.push(current);
    submissions
}

#[cfg(test)]
mod tests {
    use outcore_ops::{Place, Random, SlabOwner};

    use super::*;
    use crate::dispatch::{Arguments, Kernel, Shader};

    const MOST_WORK: u64 = 1 << 37;

    fn group(height: usize, multiply_adds: u64, pcie_bytes: u64) -> DispatchGroup {
        let work = Work { multiply_adds, pcie_bytes };
        let kernel = Kernel { shader: Shader::Copy, build: 0, settings: Default::default() };
        DispatchGroup::of("", Dispatch { kernel, workgroups: [1, height, 1], arguments: Arguments::default(), work })
    }

    #[test]
    fn a_dispatch_group_that_fits_a_submission_stays_in_one() {
        let mut both = group(1, 0, SUBMISSION_BYTES);
        both.dispatches.append(&mut group(64, MOST_WORK, 0).dispatches);
        assert_eq!(submissions(&[group(1, 5, 0), both], MOST_WORK).iter().map(Vec::len).collect::<Vec<_>>(), [2, 3]);
    }

    #[test]
    fn long_dispatches_are_cut_and_every_workgroup_runs_once() {
        let dispatch_groups = [
            group(1000, 10 * MOST_WORK, 5),
            group(200_000, 0, 0),
            group(7, MOST_WORK / 2, 0),
            group(90, 5, 7 * SUBMISSION_BYTES),
        ];
        let mut next = 0;
        for submission in submissions(&dispatch_groups, MOST_WORK) {
            let mut work = Work::NONE;
            for command in submission {
                match command {
                    Command::Dispatch { dispatch, first, height } => {
                        assert!(first == next && height <= MAX_GROUPS);
                        next += height;
                        work = work + dispatch.work.part(dispatch.workgroups[1]) * height;
                    }
                    Command::Barrier(index) => {
                        assert_eq!(std::mem::take(&mut next), dispatch_groups[index].dispatches[0].workgroups[1])
                    }
                }
            }
            assert!(work.multiply_adds <= MOST_WORK && work.pcie_bytes <= SUBMISSION_BYTES);
        }
    }

    #[test]
    fn long_copies_are_cut_and_every_byte_moves_once_and_in_order() {
        let mut random = Random(1);
        let [from, to] = [0, 1].map(|index| Place { slab: SlabOwner::unique().slab(index), offset: 0 });
        for _ in 0..100 {
            let mut end = 0;
            let mut next = |bytes| {
                end += bytes;
                Move { from: from.after(end - bytes), to: to.after(end - bytes), bytes }
            };
            let moves: Vec<Move> = (0..random.below(9)).map(|_| next(1 + random.below(3 << 30) / 3)).collect();
            let long = next(3 * SUBMISSION_BYTES as usize + 5);
            let mut moved = 0;
            for batch in copy_submissions(&[moves, vec![long]].concat()) {
                assert!((1..=SUBMISSION_BYTES as usize).contains(&batch.iter().map(|it| it.bytes).sum()));
                for piece in batch {
                    assert_eq!([piece.from, piece.to], [from.after(moved), to.after(moved)]);
                    moved += piece.bytes;
                }
            }
            assert_eq!(moved, end);
        }
    }
}
