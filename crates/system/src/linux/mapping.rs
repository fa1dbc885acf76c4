//! Memory that comes straight from the system, and not from the heap.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

/// Anonymous memory, on huge pages where the system has them. It takes RAM as it is first written.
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
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let bytes = bytes.max(1);
        // SAFETY: a new mapping at an address of the system's choice touches no other memory.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return None;
        }
        // SAFETY: the range is ours, and the advice changes no byte. A refusal only leaves small pages.
        unsafe { libc::madvise(start, bytes, libc::MADV_HUGEPAGE) };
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
        // SAFETY: the range is ours, and whatever points into it borrows the mapping.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}

/// Asks for huge pages behind a mapping that has not been written yet. A refusal only leaves small pages.
pub fn prefer_huge_pages(mapping: &mut [u8]) {
    // SAFETY: the range is borrowed, and the advice changes no byte.
    unsafe { libc::madvise(mapping.as_mut_ptr().cast(), mapping.len(), libc::MADV_HUGEPAGE) };
}
