//! The Vulkan back end of outcore.
