//! The devices that a model runs on, as users name them.

use std::fmt;
use std::str::FromStr;

use outcore_memory::Bytes;

use crate::error::Error;

/// The most cards of one model.
pub(super) const MAX_CARDS: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// A discrete card, else an integrated one, else the CPU. Never a software driver. A second discrete card is added
    /// where that pays.
    #[default]
    Auto,
    Cpu,
    Vulkan(usize),
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            other => (other.strip_prefix("vulkan:").and_then(|index| index.parse().ok()).map(Self::Vulkan))
                .ok_or_else(|| Error::option("--device", format!("`{text}`"), "auto, cpu or vulkan:N")),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Vulkan(index) => write!(f, "vulkan:{index}"),
        }
    }
}

/// A card that takes the feed-forward networks of some layers, with their experts, from [`crate::Options::device`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OtherCard {
    /// The `N` of `vulkan:N`.
    pub index: usize,
    /// Default: the first card's [`crate::Options::vram`].
    pub vram: Option<Bytes>,
    /// Whether the card is left out where it would not make decoding faster, or fails.
    pub is_optional: bool,
}

/// What `--device` takes: one device, or cards with commas between them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Devices {
    pub first: Device,
    pub others: Vec<OtherCard>,
}

impl FromStr for Devices {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let devices = text.split(',').map(str::parse).collect::<Result<Vec<Device>, _>>()?;
        let card = |device: &Device| match *device {
            Device::Vulkan(index) => Ok(OtherCard { index, vram: None, is_optional: false }),
            _ => Err(Error::option("--device", format!("`{text}`"), "a list of cards alone, as in vulkan:0,vulkan:1")),
        };
        if devices.len() > 1 {
            card(&devices[0])?;
        }
        Ok(Self { first: devices[0], others: devices[1..].iter().map(card).collect::<Result<_, _>>()? })
    }
}

impl Devices {
    /// Gives the other cards their budgets, from one size for each card or one for all. Returns the first card's.
    pub fn share_out(&mut self, sizes: &[Bytes]) -> Result<Option<Bytes>, Error> {
        let cards = 1 + self.others.len();
        if sizes.len() > 1 && sizes.len() != cards {
            let found = format!("{} sizes where --device names {cards}", sizes.len());
            return Err(Error::option("--vram", found, "one size for all cards, or one for each that --device lists"));
        }
        self.others.iter_mut().zip(sizes.iter().skip(1)).for_each(|(card, &size)| card.vram = Some(size));
        Ok(sizes.first().copied())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_cards_alone_and_one_size_or_one_for_each() {
        let mut devices: Devices = "Vulkan:2, vulkan:0,vulkan:2".parse().unwrap();
        assert_eq!(devices.first, Device::Vulkan(2));
        let cards = |devices: &Devices| Vec::from_iter(devices.others.iter().map(|card| (card.index, card.vram)));
        assert_eq!(devices.share_out(&[Bytes(5)]).unwrap(), Some(Bytes(5)));
        assert_eq!(cards(&devices), [(0, None), (2, None)]);
        assert!(devices.share_out(&[Bytes(5); 2]).unwrap_err().to_string().contains("2 sizes where --device names 3"));
        assert_eq!(devices.share_out(&[5, 6, 7].map(Bytes)).unwrap(), Some(Bytes(5)));
        assert_eq!(cards(&devices), [(0, Some(Bytes(6))), (2, Some(Bytes(7)))]);
        for wrong in ["cpu,vulkan:0", "vulkan:0,auto", "vulkan:0,", ""] {
            assert!(wrong.parse::<Devices>().is_err(), "{wrong}");
        }
    }
}
