//! Which stored rows a view has, or which values of each row, and in what order.

use std::ops::Range;

#[derive(Clone, Debug)]
pub(crate) enum Selection {
    /// The items whose index modulo `period` is in `part`.
    Part { period: usize, part: Range<usize> },
    /// All items. After the first `skip` come grids of `outer` by `inner` cells, each of `cell` items, and the view
    /// transposes each grid.
    Transposed { skip: usize, outer: usize, inner: usize, cell: usize },
    /// Each of `groups` groups of `period` items starts with sections of these sizes. The view has the first section of
    /// every group, then the second, and then the third.
    Sections { groups: usize, period: usize, sizes: [usize; 3] },
}

impl Selection {
    /// For the `outputs` of Qwen3-Next's one projection into a delta net, which has for each key head its query, its
    /// key, its values and their gates: all queries, keys and values; and all gates.
    pub fn delta_net_inputs(outputs: usize, key_heads: usize, key_size: usize) -> Option<[Self; 2]> {
        let period = outputs.checked_div(key_heads)?;
        let values = (period / 2).checked_sub(key_size)?;
        let fits = key_size > 0 && values > 0 && 2 * (key_size + values) * key_heads == outputs;
        let mixed = Self::Sections { groups: key_heads, period, sizes: [key_size, key_size, values] };
        fits.then_some([mixed, Self::Part { period, part: period - values..period }])
    }

    /// The size of the view, for `stored` items.
    pub fn len(&self, stored: usize) -> usize {
        match self {
            Self::Part { period, part } => {
                stored / period * part.len() + (stored % period).clamp(part.start, part.end) - part.start
            }
            Self::Transposed { .. } => stored,
            Self::Sections { groups, sizes, .. } => groups * sizes.iter().sum::<usize>(),
        }
    }

    /// Cuts a range of the view into runs that are stored together: the index of each in the view, and where it is.
    pub fn runs(&self, view: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let mut next = view.start;
        std::iter::from_fn(move || {
            let index = Some(next).filter(|&index| index < view.end)?;
            let (stored, together) = self.locate(index);
            next = view.end.min(index + together);
            Some((index, stored..stored + (next - index)))
        })
    }

    /// Where an item is stored, and how many items from there on are neighbours in the view too.
    fn locate(&self, index: usize) -> (usize, usize) {
        match *self {
            Self::Part { period, ref part } => {
                let within = index % part.len();
                (index / part.len() * period + part.start + within, part.len() - within)
            }
            Self::Transposed { skip, .. } if index < skip => (index, skip - index),
            Self::Transposed { skip, outer, inner, cell } => {
                let number = (index - skip) / cell;
                let within = (index - skip) % cell;
                let grid = number / (outer * inner);
                let at = number % (outer * inner);
                (skip + ((grid * outer + at % outer) * inner + at / outer) * cell + within, cell - within)
            }
            Self::Sections { groups, period, sizes } => {
                let mut start = 0;
                for size in sizes {
                    let at = index - groups * start;
                    if at < groups * size {
                        return (at / size * period + start + at % size, size - at % size);
                    }
                    start += size;
                }
                unreachable!("the view has no item {index}")
            }
        }
    }
}
