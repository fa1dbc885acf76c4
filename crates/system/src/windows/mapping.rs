//! Memory that comes straight from the system, and not from the heap.

use std::ptr::{self, NonNull};

use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAlloc, VirtualFree,
};

/// Anonymous memory. It takes RAM as it is first written, but counts against the commit limit at once.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: a mapping belongs to no thread, and gives out only its address.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(bytes: usize) -> Option<Self> {
        let bytes = bytes.max(1);
        // SAFETY: new pages at an address of the system's choice touch no other memory.
        let start = unsafe { VirtualAlloc(ptr::null(), bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE) };
        Some(Self { start: NonNull::new(start.cast())?, bytes })
    }

    pub fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.bytes)
    }

    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: new pages hold zeros, and whatever else points into them borrows the mapping.
        unsafe { self.bytes().as_mut() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and whatever points into them borrows the mapping.
        unsafe { VirtualFree(self.start.as_ptr().cast(), 0, MEM_RELEASE) };
    }
}

/// Windows gives large pages only to a new allocation, and only with a privilege that users lack. So pages stay small.
pub fn prefer_huge_pages(_mapping: &mut [u8]) {}
