//! The calls into Vulkan. Each object keeps its [`Device`] alive, and destroys itself when dropped.
//!
//! Work is only ever submitted to wait for work that has been submitted. Commands and buffers wait for the device
//! before they are freed.
#![allow(unsafe_code)]

mod buffer;
mod codebooks;
mod commands;
mod copier;
mod describe;
mod device;
mod instance;
mod pipelines;
mod queue;
mod recording;
mod slabs;
mod staging;
mod statistics;
mod submissions;

use ash::vk;
pub use buffer::Buffer;
pub use copier::{Copier, CopyOrder};
pub use device::{Device, QueueKind};
pub use instance::devices;
use outcore_ops::Error;
pub use pipelines::Pipelines;
pub use recording::Recording;
pub use slabs::{Exchange, Slabs};
pub use staging::Staging;
pub use statistics::KernelStatistics;

use crate::Description;

/// Maps the failure of a call, given the card that it was for, if any, and what it was meant to do.
fn failed(card: Option<&Description>, action: &'static str) -> impl Fn(vk::Result) -> Error {
    move |result| match (result, card) {
        (vk::Result::ERROR_DEVICE_LOST, Some(card)) => card.lost(),
        (vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY, _) => Error::DriverFull(action),
        (_, Some(card)) => Error::Device(format!(
            "the driver of {card} could not {action} ({result:?})\n  \
             update that driver, which is {}; or see `outcore doctor`, or use --device cpu",
            card.driver
        )),
        (_, None) => Error::Device(format!(
            "the Vulkan driver could not {action} ({result:?})\n  run `outcore doctor`, or use --device cpu"
        )),
    }
}
