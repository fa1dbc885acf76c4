//! Which positions a token sees, beyond those up to its own.

use std::ops::Range;

use crate::{Attention, Graph, Run};

/// How the tokens of one run see each other. Each sees all positions before the run, as far as a sliding window lets it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mask<'a> {
    #[default]
    Causal,
    /// Each token sees all of the run's.
    Full,
    /// Causal, but the tokens of a *span* all see each other. Spans count the run's tokens, are in order and do not overlap.
    Spans(&'a [Range<usize>]),
}

/// The layers of attention that follow a run's [`Mask`]. All others are causal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MaskedLayers {
    pub full: bool,
    /// A token's window starts where it would without a mask, and ends with its span.
    pub sliding: bool,
}

impl MaskedLayers {
    pub const ALL: Self = Self { full: true, sliding: true };
}

impl Graph {
    pub fn is_masked(&self, layer: &Attention) -> bool {
        if layer.heads.window.is_some() { self.masked_layers.sliding } else { self.masked_layers.full }
    }
}

impl Run<'_> {
    /// The last position that each token sees, in layers that are masked or not.
    pub fn last_seen(&self, is_masked: bool) -> impl Iterator<Item = usize> {
        let end = move |token: usize| match self.mask {
            Mask::Full if is_masked => self.tokens,
            Mask::Spans(spans) if is_masked => {
                let span = spans.get(spans.partition_point(|span| span.end <= token));
                span.filter(|span| span.contains(&token)).map_or(token + 1, |span| span.end.min(self.tokens))
            }
            _ => token + 1,
        };
        (0..self.tokens).map(move |token| self.start + end(token) - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_sees_to_the_end_of_its_span() {
        let last_seen = |mask, is_masked| {
            let run = Run {
                start: 10,
                tokens: 6,
                outputs: 0,
                tentative: 0,
                mask,
                capture: None,
                draws: &[],
                pages: &[],
                state: &[],
            };
            Vec::from_iter(run.last_seen(is_masked))
        };
        let spans = Mask::Spans(&[1..3, 3..5]);
        assert_eq!(last_seen(spans, true), [10, 12, 12, 14, 14, 15]);
        assert_eq!(last_seen(Mask::Full, true), [15; 6]);
        assert_eq!([last_seen(spans, false), last_seen(Mask::Causal, true)], [[10, 11, 12, 13, 14, 15]; 2]);
    }
}
