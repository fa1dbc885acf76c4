//! The scores of an indexer, and its choice among them.

use super::math::{round11, settle};

/// The lines that are scored side by side.
pub const SCORED_LINES: usize = 64;

/// The sum over heads of a weight times the positive part of a dot product. `keys` has each dimension of some lines.
///
/// Queries are rounded to 11 bits and keys are f16s, so their products are exact.
#[inline(always)]
pub fn index_scores(queries: &[f32], weights: Option<&[f32]>, keys: &[[f32; SCORED_LINES]]) -> [f32; SCORED_LINES] {
    let mut scores = [0.0; SCORED_LINES];
    for (head, query) in queries.chunks_exact(keys.len()).enumerate() {
        let mut dots = [0.0; SCORED_LINES];
        for (&query, keys) in query.iter().zip(keys) {
            let query = round11(query);
            for (dot, key) in dots.iter_mut().zip(keys) {
                *dot += query * key;
            }
        }
        let weight = weights.map_or(1.0, |weights| weights[head]);
        for (score, &dot) in scores.iter_mut().zip(&dots) {
            *score += settle(if dot > 0.0 { dot * weight } else { 0.0 });
        }
    }
    scores
}

/// Fills `out` with the numbers of the best lines, in rising order. Ties go to the lower number. The order is total, so
/// that even NaN scores name distinct lines. There are more scores than are chosen.
pub fn choose_lines(scores: &[f32], out: &mut [u32]) {
    let mut lines: Vec<u32> = (0..scores.len() as u32).collect();
    let better_first = |a: &u32, b: &u32| scores[*b as usize].total_cmp(&scores[*a as usize]).then(a.cmp(b));
    out.copy_from_slice(lines.select_nth_unstable_by(out.len(), better_first).0);
    out.sort_unstable();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_go_to_the_lower_line_and_nan_names_none_twice() {
        let chosen = |scores: &[f32]| {
            let mut out = [9; 3];
            choose_lines(scores, &mut out);
            out
        };
        assert_eq!(chosen(&[0.0, -1.0, 0.0, 2.0, 0.0]), [0, 2, 3]);
        assert_eq!(chosen(&[f32::NAN; 4]), [0, 1, 2]);
    }
}
