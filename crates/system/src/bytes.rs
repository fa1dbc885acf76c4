//! Sizes, as people type and read them.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::str::FromStr;

/// A size. It parses from `8GiB`, `8 GB`, `8g`, `1.5G` or a count of bytes. As in `dd`, `GB` is a power of 1000, and
/// `G` and `GiB` are powers of 1024.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub u64);

const PREFIXES: [&str; 5] = ["", "K", "M", "G", "T"];

impl Bytes {
    pub const ZERO: Self = Self(0);

    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    pub const fn of(count: usize) -> Self {
        Self(count as u64)
    }

    pub fn as_usize(self) -> usize {
        usize::try_from(self.0).unwrap_or(usize::MAX)
    }

    pub const fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    /// The part of this size that `part` is of `whole`, and at most all of it.
    pub fn in_proportion(self, part: Self, whole: Self) -> Self {
        if part >= whole { self } else { Self((u128::from(self.0) * u128::from(part.0) / u128::from(whole.0)) as u64) }
    }

    /// The next size that prints as it is, so that a need is never understated.
    pub fn rounded_up(self) -> Self {
        self.rounded(f64::ceil)
    }

    pub fn rounded_down(self) -> Self {
        self.rounded(f64::floor)
    }

    fn rounded(self, round: fn(f64) -> f64) -> Self {
        let unit = 1024_f64.powi(self.power() as i32);
        Self((round(self.0 as f64 * 100.0 / unit) * unit / 100.0) as u64)
    }

    fn power(self) -> usize {
        (self.0.max(1).ilog2() as usize / 10).min(PREFIXES.len() - 1)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.power();
        let number = (self.0 as f64 * 100.0 / 1024_f64.powi(power as i32)).round() / 100.0;
        f.pad(&format!("{number} {}{}B", PREFIXES[power], if power > 0 { "i" } else { "" }))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseBytesError(String);

impl fmt::Display for ParseBytesError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` is not a size\n  write it like 8GiB, 8 GB, 8g or 1.5G", self.0)
    }
}

impl std::error::Error for ParseBytesError {}

impl FromStr for Bytes {
    type Err = ParseBytesError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let upper = text.trim().to_ascii_uppercase();
        let (number, unit) =
            upper.split_at(upper.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(upper.len()));
        let factor = PREFIXES.iter().zip(0..).find_map(|(prefix, power)| match unit.trim().strip_prefix(prefix)? {
            "B" => Some(1000_f64.powi(power)),
            "" => Some(1024_f64.powi(power)),
            "I" | "IB" if power > 0 => Some(1024_f64.powi(power)),
            _ => None,
        });
        let bytes = number.parse::<f64>().ok().zip(factor).map(|(number, factor)| (number * factor).round());
        let bytes = bytes.filter(|&bytes| bytes < i64::MAX as f64);
        bytes.map(|bytes| Self(bytes as u64)).ok_or_else(|| ParseBytesError(text.into()))
    }
}

impl Add for Bytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Sub for Bytes {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }
}

impl AddAssign for Bytes {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Bytes {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::ZERO, Add::add)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn sizes_read_as_people_type_them() {
        let sizes = [
            ("8GiB", 8 << 30),
            ("8 GB", 8_000_000_000),
            ("8g", 8 << 30),
            ("1.5G", 3 << 29),
            (" 900 mib\r\n", 900 << 20),
            ("4Gi", 4 << 30),
            (".5k", 512),
            ("12 B", 12),
            ("0", 0),
        ];
        for (text, bytes) in sizes {
            assert_eq!(text.parse(), Ok(Bytes(bytes)), "{text}");
        }
        for text in ["", "G", "-1G", "1e3", "1.2.3M", "8 gigs", "8iB", "inf", "NaN", "1,5G", "99999999T", "８G"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(Config { cases: 20_000, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn a_printed_need_is_enough_when_typed_back(bits: u64, shift in 20..64) {
            let size = Bytes(bits >> shift);
            let typed = |size: Bytes| size.to_string().parse::<Bytes>().unwrap();
            prop_assert!(typed(size.rounded_up()) >= size && typed(size.rounded_down()) <= size);
            prop_assert!(size.rounded_up().0 - size.rounded_down().0 <= size.0 / 100 + 1);
        }
    }

    #[test]
    fn sizes_print_in_their_largest_unit() {
        assert_eq!([Bytes(0), Bytes(1536), Bytes(8 << 30)].map(|size| size.to_string()), ["0 B", "1.5 KiB", "8 GiB"]);
    }
}
