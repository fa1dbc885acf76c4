//! The K types, whose scales are searched for.
//!
//! A block is runs of values, each on a line: `step * level - minimum`. For each run, some trial lines give levels,
//! and least squares the best line for those. The best of all is then rounded, to multiples of the block's factors, in
//! whichever direction costs least. Runs are the innermost index, so that the compiler puts them in vector lanes.

use std::array::from_fn;

use half::f16;

use super::encode::{extreme, put_nibbles};

/// Adding and subtracting this, 1.5 * 2^23, rounds a small float without a call into the C library.
const ROUNDER: f32 = 12_582_912.0;

#[derive(Clone, Copy)]
struct Lines<const RUNS: usize> {
    steps: [f32; RUNS],
    minimums: [f32; RUNS],
}

/// Sums over a run's values `x` at levels `q`, each term times its value's importance.
#[derive(Clone, Copy)]
struct Sums {
    ones: f32,
    x: f32,
    q: f32,
    qq: f32,
    qx: f32,
}

impl Sums {
    /// The squared error of a line, less a term that is the same for every line.
    fn cost(self, step: f32, minimum: f32) -> f32 {
        step * (step * self.qq - 2.0 * (self.qx + minimum * self.q)) + minimum * (minimum * self.ones + 2.0 * self.x)
    }

    /// The step and the minimum that cost least. A minimum is never negative.
    fn best_line(self, with_minimum: bool) -> (f32, f32) {
        let spread = self.ones * self.qq - self.q * self.q;
        let step = (self.ones * self.qx - self.q * self.x) / spread;
        let minimum = (step * self.q - self.x) / self.ones;
        if with_minimum && spread > 0.0 && step >= 0.0 && minimum > 0.0 {
            (step, minimum)
        } else {
            (if self.qq > 0.0 { self.qx / self.qq } else { 0.0 }, 0.0)
        }
    }
}

/// A block's values, `[index][run]`.
struct Runs<const RUNS: usize, const LENGTH: usize> {
    values: [[f32; RUNS]; LENGTH],
    /// Large weights matter more than their share of the squared error says.
    importance: [[f32; RUNS]; LENGTH],
    totals: [Totals; RUNS],
    levels: Bounds,
}

/// Sums over one run's values.
#[derive(Clone, Copy)]
struct Totals {
    importance: f32,
    /// The sum of each value times its importance.
    weighted: f32,
}

/// The ends of a range of whole numbers.
#[derive(Clone, Copy)]
struct Bounds {
    lowest: f32,
    highest: f32,
}

impl<const RUNS: usize, const LENGTH: usize> Runs<RUNS, LENGTH> {
    fn new(block: &[f32; 256], levels: Bounds) -> Self {
        let values: [[f32; RUNS]; LENGTH] = from_fn(|i| from_fn(|run| block[run * LENGTH + i]));
        let typical: [f32; RUNS] =
            from_fn(|run| (values.iter().map(|x| x[run] * x[run]).sum::<f32>() / LENGTH as f32).sqrt());
        let importance = values.map(|x| from_fn(|run| typical[run] + x[run].abs()));
        let add = |run: usize| {
            move |sum: Totals, i: usize| Totals {
                importance: sum.importance + importance[i][run],
                weighted: sum.weighted + importance[i][run] * values[i][run],
            }
        };
        let zero = Totals { importance: 0.0, weighted: 0.0 };
        Self { values, importance, totals: from_fn(|run| (0..LENGTH).fold(zero, add(run))), levels }
    }

    /// Each value's nearest level on its run's line.
    #[inline(always)]
    fn for_levels(&self, lines: &Lines<RUNS>, mut visit: impl FnMut(usize, usize, f32)) {
        let inverses = lines.steps.map(|step| if step.is_normal() { 1.0 / step } else { 0.0 });
        let Bounds { lowest, highest } = self.levels;
        for (i, values) in self.values.iter().enumerate() {
            for run in 0..RUNS {
                let exact = (values[run] + lines.minimums[run]) * inverses[run];
                let above = if exact > lowest { exact } else { lowest };
                visit(i, run, (if above < highest { above } else { highest } + ROUNDER) - ROUNDER);
            }
        }
    }

    fn sums(&self, lines: &Lines<RUNS>) -> [Sums; RUNS] {
        let [mut q, mut qq, mut qx] = [[0.0; RUNS]; 3];
        self.for_levels(lines, |i, run, level| {
            let term = self.importance[i][run] * level;
            q[run] += term;
            qq[run] += term * level;
            qx[run] += term * self.values[i][run];
        });
        from_fn(|run| Sums {
            ones: self.totals[run].importance,
            x: self.totals[run].weighted,
            q: q[run],
            qq: qq[run],
            qx: qx[run],
        })
    }

    /// For each run, the cheapest line that `choose` makes of a trial's step and minimum, and the sums at its levels.
    fn cheapest(
        &self,
        trials: impl Iterator<Item = Lines<RUNS>>,
        choose: impl Fn(f32, f32, Sums) -> (f32, f32),
    ) -> Lines<RUNS> {
        let mut best = Lines { steps: [0.0; RUNS], minimums: [0.0; RUNS] };
        let mut costs = [0.0; RUNS];
        for trial in trials {
            for (run, sums) in self.sums(&trial).into_iter().enumerate() {
                let (step, minimum) = choose(trial.steps[run], trial.minimums[run], sums);
                let cost = sums.cost(step, minimum);
                if cost < costs[run] {
                    (costs[run], best.steps[run], best.minimums[run]) = (cost, step, minimum);
                }
            }
        }
        best
    }

    /// Levels in the block's order, less the lowest.
    fn levels(&self, lines: &Lines<RUNS>) -> [u8; 256] {
        let mut levels = [0; 256];
        self.for_levels(lines, |i, run, level| levels[run * LENGTH + i] = (level - self.levels.lowest) as u8);
        levels
    }
}

/// A block's f16, and the whole numbers that it may be multiplied by.
#[derive(Clone, Copy)]
struct Factor {
    half: f16,
    range: Bounds,
}

impl Factor {
    /// The factor with which the extreme of `values` is the end of `range` that is further from zero.
    fn spanning(values: &[f32], range: Bounds) -> Self {
        let exact = extreme(values) / if -range.lowest > range.highest { range.lowest } else { range.highest };
        let half = f16::from_f32(exact);
        // Subnormals are coarse, and one that is too small would clip.
        let short = !half.is_normal() && half.to_f32().abs() < exact.abs();
        Self { half: f16::from_bits(half.to_bits() + u16::from(short)), range }
    }

    /// The multiples that are nearest to `values`, moved by `offset`.
    fn multiples<const RUNS: usize>(self, values: [f32; RUNS], offset: i8) -> [f32; RUNS] {
        let factor = self.half.to_f32();
        let nearest = |value: f32| if factor == 0.0 { 0.0 } else { (value / factor + ROUNDER) - ROUNDER };
        values.map(|value| (nearest(value) + f32::from(offset)).clamp(self.range.lowest, self.range.highest))
    }

    fn round<const RUNS: usize>(self, values: [f32; RUNS], offset: i8) -> [f32; RUNS] {
        let factor = self.half.to_f32();
        self.multiples(values, offset).map(|multiple| multiple * factor)
    }
}

pub fn q4_k(values: &[f32; 256], block: &mut [u8; 144]) {
    let runs = Runs::<8, 32>::new(values, Bounds { lowest: 0.0, highest: 15.0 });
    let bound = |pick: fn(f32, f32) -> f32| -> [f32; 8] {
        from_fn(|run| values[32 * run..][..32].iter().copied().fold(0.0, pick))
    };
    let lowest = bound(f32::min);
    let highest = bound(f32::max);
    // Each end of the run lies up to half a step inside the levels, or up to one outside.
    let overhangs = [-0.5, -0.2, 0.1, 0.4, 0.8];
    let trials = overhangs.into_iter().flat_map(|low| overhangs.map(|high| (low, high))).map(|(low, high)| {
        let steps = from_fn(|run| (highest[run] - lowest[run]) / (15.0 + low + high));
        Lines { steps, minimums: from_fn(|run| -lowest[run] - low * steps[run]) }
    });
    let free = runs.cheapest(trials, |_, _, sums| sums.best_line(true));

    let [of_steps, of_minimums] =
        [free.steps, free.minimums].map(|all| Factor::spanning(&all, Bounds { lowest: 0.0, highest: 63.0 }));
    let trials = (-1..=1).flat_map(|by| [-1, 0, 1].map(|other| (by, other)));
    let trials = trials.map(|(by, other)| Lines {
        steps: of_steps.round(free.steps, by),
        minimums: of_minimums.round(free.minimums, other),
    });
    let lines = runs.cheapest(trials, |step, minimum, _| (step, minimum));

    block[..2].copy_from_slice(&of_steps.half.to_le_bytes());
    block[2..4].copy_from_slice(&of_minimums.half.to_le_bytes());
    let sixes = [of_steps.multiples(lines.steps, 0), of_minimums.multiples(lines.minimums, 0)]
        .map(|all| all.map(|it| it as u8));
    for run in 0..4 {
        for (field, sixes) in sixes.iter().enumerate() {
            block[4 + 4 * field + run] = sixes[run] | sixes[run + 4] >> 4 << 6;
        }
        block[12 + run] = sixes[0][run + 4] & 15 | sixes[1][run + 4] << 4;
    }
    runs.levels(&lines)
        .chunks(64)
        .zip(block[16..].chunks_mut(32))
        .for_each(|(levels, bytes)| put_nibbles(levels, bytes));
}

pub fn q6_k(values: &[f32; 256], block: &mut [u8; 210]) {
    let runs = Runs::<16, 16>::new(values, Bounds { lowest: -32.0, highest: 31.0 });
    let minimums = [0.0; 16];
    let extremes: [f32; 16] = from_fn(|run| extreme(&values[16 * run..][..16]));
    // With so few values in a run, some steps happen to fit them far better than their neighbours do.
    let trials = (0..20).map(|i| Lines { steps: extremes.map(|extreme| extreme / (0.25 * i as f32 - 32.5)), minimums });
    let free = runs.cheapest(trials, |_, _, sums| sums.best_line(false));

    let factor = Factor::spanning(&free.steps, Bounds { lowest: -128.0, highest: 127.0 });
    let trials = (-3..=3).map(|by| Lines { steps: factor.round(free.steps, by), minimums });
    let lines = runs.cheapest(trials, |step, _, _| (step, 0.0));

    for (side, levels) in runs.levels(&lines).chunks(128).enumerate() {
        put_nibbles(levels, &mut block[64 * side..][..64]);
        for (i, byte) in block[128 + 32 * side..][..32].iter_mut().enumerate() {
            *byte = (0..4).map(|quarter| levels[32 * quarter + i] >> 4 << (2 * quarter)).sum();
        }
    }
    block[192..208].copy_from_slice(&factor.multiples(lines.steps, 0).map(|multiple| multiple as i8 as u8));
    block[208..].copy_from_slice(&factor.half.to_le_bytes());
}
