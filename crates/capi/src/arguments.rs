//! Checked access to what a caller points to.

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::{ptr, slice};

use crate::status::outcore_status::*;
use crate::status::{Outcome, Refusal, invalid};

/// No struct of any release will be larger.
const MAX_STRUCT: usize = 4096;

fn null(name: &str) -> Refusal {
    invalid(format!("{name} is null\n  give a valid pointer"))
}

pub(crate) fn given<T>(argument: Option<T>, name: &str) -> Outcome<T> {
    argument.ok_or_else(|| null(name))
}

pub(crate) fn locked<'a, T>(handle: &'a Mutex<T>, name: &str) -> Outcome<MutexGuard<'a, T>> {
    handle.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Refusal(OUTCORE_BUSY, format!("another thread is using this {name}\n  try again")),
        TryLockError::Poisoned(_) => Refusal(OUTCORE_INTERNAL, format!("this {name} has had a fault\n  free it")),
    })
}

/// Frees a handle, unless a call is using its `lock`.
pub(crate) unsafe fn free<Handle, T>(handle: *mut Handle, lock: fn(&Handle) -> &Mutex<T>, name: &str) -> Outcome {
    // SAFETY: the handle is null, or came from a box.
    let Some(own) = (unsafe { handle.as_ref() }) else { return Ok(()) };
    if let Err(busy @ Refusal(OUTCORE_BUSY, _)) = locked(lock(own), name) {
        return Err(busy);
    }
    // SAFETY: no call is using it, and the caller starts no other.
    drop(unsafe { Box::from_raw(handle) });
    Ok(())
}

/// An empty list may be null.
pub(crate) unsafe fn list<'a, T>(start: *const T, count: usize, name: &str) -> Outcome<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if start.is_null() => Err(null(name)),
        _ if count > isize::MAX as usize / size_of::<T>() => Err(invalid(format!("{name} cannot have {count} items"))),
        // SAFETY: the caller has so many items there.
        _ => Ok(unsafe { slice::from_raw_parts(start, count) }),
    }
}

pub(crate) fn utf8<'a>(bytes: &'a [u8], name: &str) -> Outcome<&'a str> {
    str::from_utf8(bytes).map_err(|error| invalid(format!("{name} is not UTF-8: {error}\n  convert it")))
}

/// A string that ends with a zero, unless it is null.
pub(crate) unsafe fn string<'a>(start: *const c_char, name: &str) -> Outcome<Option<&'a str>> {
    // SAFETY: the caller's string has a terminator.
    (!start.is_null()).then(|| utf8(unsafe { CStr::from_ptr(start) }.to_bytes(), name)).transpose()
}

/// As [`string`], but on Linux it need not be UTF-8.
pub(crate) unsafe fn path(start: *const c_char, name: &str) -> Outcome<Option<PathBuf>> {
    // SAFETY: the caller's string has a terminator.
    let path = (!start.is_null()).then(|| outcore_system::path_from_bytes(unsafe { CStr::from_ptr(start) }.to_bytes()));
    path.map(|path| path.ok_or_else(|| invalid(format!("{name} is not UTF-8\n  convert it")))).transpose()
}

/// Room for a call's results, and where their count goes.
pub(crate) struct Buffer<'a, T> {
    start: *mut T,
    capacity: usize,
    count: &'a mut usize,
}

impl<'a, T: Copy> Buffer<'a, T> {
    pub unsafe fn new(start: *mut T, capacity: usize, count: Option<&'a mut usize>) -> Outcome<Self> {
        if start.is_null() && capacity > 0 {
            return Err(null("the buffer"));
        }
        Ok(Self { start, capacity, count: given(count, "the pointer for the count")? })
    }

    /// Copies items to an offset, if they fit there.
    pub fn put(&mut self, offset: usize, items: &[T]) {
        if !items.is_empty() && offset + items.len() <= self.capacity {
            // SAFETY: the caller's buffer has this capacity, and is none of the library's memory.
            unsafe { ptr::copy_nonoverlapping(items.as_ptr(), self.start.add(offset), items.len()) };
        }
    }

    pub fn end(self, count: usize) -> Outcome {
        *self.count = count;
        let short = format!("this needs room for {count}, and the buffer has {}\n  give a larger one", self.capacity);
        if count <= self.capacity { Ok(()) } else { Err(Refusal(OUTCORE_BUFFER_TOO_SHORT, short)) }
    }

    pub fn fill(mut self, items: &[T]) -> Outcome {
        self.put(0, items);
        self.end(items.len())
    }
}

/// The length that a struct claims in its first field.
unsafe fn size<T>(start: *const T, name: &str) -> Outcome<usize> {
    // SAFETY: such a struct starts with its size.
    match *given(unsafe { start.cast::<usize>().as_ref() }, name)? {
        size @ 8..=MAX_STRUCT if size.is_multiple_of(align_of::<usize>()) => Ok(size),
        size => Err(invalid(format!("{name} has the size {size}\n  set its field `size` to sizeof the struct"))),
    }
}

/// Reads a struct of any release. Fields that it lacks are zero, and those that we lack must be. Null is all zeros.
///
/// Zeros must be a valid `T`.
pub(crate) unsafe fn read_sized<T>(start: *const T, name: &str) -> Outcome<T> {
    // SAFETY: the caller's struct has the bytes that it claims, of which at most a `T` are copied.
    unsafe {
        let mut own: T = std::mem::zeroed();
        let bytes = list(start.cast::<u8>(), if start.is_null() { 0 } else { size(start, name)? }, name)?;
        let (known, rest) = bytes.split_at(bytes.len().min(size_of::<T>()));
        if rest.iter().any(|&byte| byte != 0) {
            return Err(invalid(format!(
                "{name} has settings of a later release\n  update outcore, or leave them zero"
            )));
        }
        ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut own).cast(), known.len());
        Ok(own)
    }
}

/// Fills a struct of any release from `make`, as far as both go. It keeps its size.
pub(crate) unsafe fn write_sized<T>(start: *mut T, name: &str, make: impl FnOnce() -> Outcome<T>) -> Outcome {
    const FIRST: usize = size_of::<usize>();
    // SAFETY: the caller's struct has the bytes that it claims.
    unsafe {
        let size = size(start, name)?.min(size_of::<T>());
        let own = make()?;
        ptr::copy_nonoverlapping((&raw const own).cast::<u8>().add(FIRST), start.cast::<u8>().add(FIRST), size - FIRST);
    }
    Ok(())
}

/// Zero stands for a default.
pub(crate) fn unless_zero<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}
