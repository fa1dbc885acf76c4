//! One thread's buffers.

use bytemuck::{Pod, Zeroable};

use super::LINE;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; LINE]);

pub struct Workspace(Box<[Line]>);

impl Workspace {
    /// Attention with the largest heads needs the most.
    pub const BYTES: usize = 640 << 10;

    pub fn room(&mut self) -> Room<'_> {
        Room(&mut self.0)
    }
}

impl Default for Workspace {
    fn default() -> Self {
        Self(bytemuck::zeroed_slice_box(Self::BYTES / LINE))
    }
}

/// What is left of a workspace.
pub struct Room<'a>(&'a mut [Line]);

impl<'a> Room<'a> {
    /// A buffer that starts on a cache line, and holds whatever was there before.
    pub fn take<T: Pod>(&mut self, count: usize) -> &'a mut [T] {
        let bytes = count * size_of::<T>();
        let lines = self.0.split_off_mut(..bytes.div_ceil(LINE)).expect("a task fits the workspace");
        bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<_, u8>(lines)[..bytes])
    }
}
