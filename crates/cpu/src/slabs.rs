//! Slabs, and the bounds-checked views through which threads share them.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use bytemuck::Pod;
use outcore_ops::{Error, Place, SlabId, SlabTable, Tier, Writer};

use crate::system::Mapping;

#[derive(Clone, Default)]
pub struct Slabs(SlabTable<Mapping>);

impl Writer for Slabs {
    fn write(&self, place: Place, bytes: &[u8]) -> Result<(), Error> {
        // SAFETY: writers keep to ranges that nothing else is using.
        unsafe { self.grid(place, 1, bytes.len()).write(0, 0..bytes.len()) }.copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, place: Place, out: &mut [u8]) -> Result<(), Error> {
        // SAFETY: readers keep to ranges that nothing is writing.
        out.copy_from_slice(unsafe { self.grid(place, 1, out.len()).row(0) });
        Ok(())
    }
}

impl Slabs {
    pub fn allocate(&mut self, slab: SlabId, bytes: usize) -> Result<(), Error> {
        self.0.insert(slab, Mapping::new(bytes).ok_or(Error::OutOfMemory { tier: Tier::Ram, bytes })?);
        Ok(())
    }

    pub fn release(&mut self, slab: SlabId) {
        self.0.remove(slab);
    }

    pub fn borrow(&mut self, owner: Option<&Self>, chosen: fn(SlabId) -> bool) {
        self.0.borrow(owner.map(|owner| &owner.0), chosen);
    }

    /// Panics unless the rows lie within a slab.
    pub fn grid<T: Pod>(&self, place: Place, rows: usize, width: usize) -> Grid<'_, T> {
        let slab = self.0.get(place.slab).bytes();
        let bytes = rows.saturating_mul(width).saturating_mul(size_of::<T>());
        assert!(place.offset.saturating_add(bytes) <= slab.len(), "{bytes} bytes at {place:?} overrun the slab");
        assert!(place.offset.is_multiple_of(align_of::<T>()));
        // SAFETY: the offset is within the slab.
        let start = unsafe { slab.cast::<u8>().add(place.offset) }.cast();
        Grid { start, rows, width, slabs: PhantomData }
    }
}

/// Rows in a slab, of which different threads may hold different parts.
#[derive(Clone, Copy)]
pub struct Grid<'a, T> {
    start: NonNull<T>,
    rows: usize,
    width: usize,
    slabs: PhantomData<&'a Slabs>,
}

// SAFETY: a grid holds plain data, and its users answer for keeping threads apart.
unsafe impl<T: Pod> Sync for Grid<'_, T> {}

impl<'a, T: Pod> Grid<'a, T> {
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
