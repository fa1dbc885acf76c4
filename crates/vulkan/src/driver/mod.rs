//! The calls into Vulkan. Each object keeps its [`Device`] alive, and destroys itself when dropped.
//!
//! Submission is synchronous: [`Device::run`] returns when the work is done or the device is lost. So nothing is in
//! use by the device when it is dropped, and the host never touches mapped memory while a kernel does.
#![allow(unsafe_code)]

mod buffer;
mod commands;
mod device;
mod instance;
mod pipelines;
mod staging;

use ash::vk;
pub use buffer::Buffer;
pub use commands::Recording;
pub use device::Device;
pub use instance::devices;
use outcore_ops::Error;
pub use pipelines::Pipelines;
pub use staging::Staging;

/// Maps the failure of a call, given what it was meant to do.
fn failed(action: &'static str) -> impl Fn(vk::Result) -> Error {
    move |result| match result {
        vk::Result::ERROR_DEVICE_LOST => Error::DeviceLost,
        _ => Error::Device(format!(
            "the Vulkan driver could not {action} ({result:?})\n  run `outcore doctor`, or use --device cpu"
        )),
    }
}
