//! The calls into Vulkan. Each object keeps its [`Device`] alive, and destroys itself when dropped.
//!
//! Work is only ever submitted to wait for work that has been submitted. Commands and buffers wait for the device
//! before they are freed.
#![allow(unsafe_code)]

mod buffer;
mod codebooks;
mod commands;
mod copier;
mod device;
mod instance;
mod pipelines;
mod queue;
mod recording;
mod slabs;
mod staging;

use ash::vk;
pub use buffer::Buffer;
pub use copier::{Copier, CopyOrder};
pub use device::{Device, QueueKind};
pub use instance::devices;
use outcore_ops::Error;
pub use pipelines::Pipelines;
pub use recording::{Recording, SUBMISSION_WORK};
pub use slabs::{Exchange, Slabs};
pub use staging::Staging;

/// Maps the failure of a call, given what it was meant to do.
fn failed(action: &'static str) -> impl Fn(vk::Result) -> Error {
    move |result| match result {
        vk::Result::ERROR_DEVICE_LOST => Error::DeviceLost,
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY => Error::DriverFull(action),
        _ => Error::Device(format!(
            "the Vulkan driver could not {action} ({result:?})\n  run `outcore doctor`, or use --device cpu"
        )),
    }
}
