//! The C library's heap.
#![allow(unsafe_code)]

/// When it is dropped, the heap gives its free pages back to the system. A driver's compiler leaves many.
#[derive(Default)]
pub struct HeapTrimmer;

impl Drop for HeapTrimmer {
    fn drop(&mut self) {
        // SAFETY: it frees no block that is in use.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::malloc_trim(0)
        };
    }
}

/// Makes later threads allocate from the process's first heap. With a heap each, what one thread has freed would serve
/// no other, and each heap would reserve 64 MiB of address space.
pub fn share_one_heap() {
    // SAFETY: it changes only where later blocks come from.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}
