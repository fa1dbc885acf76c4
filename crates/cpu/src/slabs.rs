//! Slabs, and the bounds-checked views through which threads share them.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use bytemuck::Pod;
use outcore_ops::{Place, SlabView};
use outcore_system::Mapping;

/// The slabs that one step uses.
pub struct Slabs(pub SlabView<Mapping>);

impl Slabs {
    /// Panics unless the rows lie within a slab.
    pub fn grid<T: Pod>(&self, place: Place, rows: usize, width: usize) -> Grid<'_, T> {
        Grid::within(self.0.get(place.slab), place, rows, width)
    }
}

/// Rows in a slab, of which different threads may hold different parts.
#[derive(Clone, Copy)]
pub struct Grid<'a, T> {
    start: NonNull<T>,
    rows: usize,
    width: usize,
    slabs: PhantomData<&'a Mapping>,
}

// SAFETY: a grid holds plain data, and its users answer for keeping threads apart.
unsafe impl<T: Pod> Sync for Grid<'_, T> {}

impl<'a, T: Pod> Grid<'a, T> {
    /// Panics unless the rows lie within the slab, which must be the place's.
    pub fn within(slab: &'a Mapping, place: Place, rows: usize, width: usize) -> Self {
        let slab = slab.bytes();
        let bytes = rows.saturating_mul(width).saturating_mul(size_of::<T>());
        assert!(place.offset.saturating_add(bytes) <= slab.len(), "{bytes} bytes at {place:?} overrun the slab");
        assert!(place.offset.is_multiple_of(align_of::<T>()));
        // SAFETY: the offset is within the slab.
        let start = unsafe { slab.cast::<u8>().add(place.offset) }.cast();
        Self { start, rows, width, slabs: PhantomData }
    }

    pub fn over(values: &'a mut [T], width: usize) -> Self {
        Self { rows: values.len() / width, start: NonNull::from(values).cast(), width, slabs: PhantomData }
    }

    pub fn width(self) -> usize {
        self.width
    }

    fn span(self, row: usize, columns: Range<usize>) -> NonNull<[T]> {
        assert!(row < self.rows && columns.start <= columns.end && columns.end <= self.width);
        // SAFETY: the span is within the grid, which is within its slab.
        NonNull::slice_from_raw_parts(unsafe { self.start.add(row * self.width + columns.start) }, columns.len())
    }

    /// # Safety
    /// Nothing writes these elements while the slice lives.
    pub unsafe fn read(self, row: usize, columns: Range<usize>) -> &'a [T] {
        // SAFETY: mapped bytes are valid plain data, and the caller rules out writers.
        unsafe { self.span(row, columns).as_ref() }
    }

    /// # Safety
    /// As for [`Self::read`].
    pub unsafe fn row(self, row: usize) -> &'a [T] {
        // SAFETY: passed on to the caller.
        unsafe { self.read(row, 0..self.width) }
    }

    /// # Safety
    /// Nothing else reads or writes these elements while the slice lives.
    pub unsafe fn write(self, row: usize, columns: Range<usize>) -> &'a mut [T] {
        // SAFETY: mapped bytes are valid plain data, and the caller rules out other users.
        unsafe { self.span(row, columns).as_mut() }
    }
}
