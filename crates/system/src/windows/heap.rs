//! The process's heaps.

use std::ptr;

use windows_sys::Win32::System::Memory::{HeapOptimizeResources, HeapSetInformation};
use windows_sys::Win32::System::SystemServices::{
    HEAP_OPTIMIZE_RESOURCES_CURRENT_VERSION, HEAP_OPTIMIZE_RESOURCES_INFORMATION,
};

/// When it is dropped, the heaps give their free pages back to the system. A driver's compiler leaves many.
#[derive(Default)]
pub struct HeapTrimmer;

impl Drop for HeapTrimmer {
    fn drop(&mut self) {
        let request =
            HEAP_OPTIMIZE_RESOURCES_INFORMATION { Version: HEAP_OPTIMIZE_RESOURCES_CURRENT_VERSION, Flags: 0 };
        let all_heaps = ptr::null_mut();
        // SAFETY: the struct is the one for this class, which frees no block that is in use.
        unsafe {
            HeapSetInformation(all_heaps, HeapOptimizeResources, (&raw const request).cast(), size_of_val(&request))
        };
    }
}

/// On Windows, all threads allocate from one heap already.
pub fn share_one_heap() {}
