//! Buffers by their ids.

use std::sync::Arc;

use outcore_ops::{Error, Place, SlabId, Tier, Writer};

use super::{Buffer, Device, Staging};

#[derive(Clone)]
pub struct Slabs {
    device: Arc<Device>,
    buffers: Vec<Option<Arc<Buffer>>>,
    pub(super) staging: Arc<Staging>,
}

impl Slabs {
    pub fn new(device: &Arc<Device>) -> Result<Self, Error> {
        Ok(Self { device: device.clone(), buffers: Vec::new(), staging: Arc::new(Staging::new(device)?) })
    }

    pub fn allocate(&mut self, slab: SlabId, tier: Tier, bytes: usize) -> Result<(), Error> {
        let index = slab.0 as usize;
        self.buffers.resize(self.buffers.len().max(index + 1), None);
        assert!(self.buffers[index].is_none(), "{slab:?} is in use");
        self.buffers[index] = Some(Arc::new(Buffer::new(&self.device, tier, bytes)?));
        Ok(())
    }

    pub fn release(&mut self, slab: SlabId) {
        self.buffers[slab.0 as usize] = None;
    }

    /// Has no slabs, and copies through the same buffers.
    pub fn sibling(&self) -> Self {
        Self { buffers: Vec::new(), ..self.clone() }
    }

    pub fn borrow(&mut self, owner: Option<&Self>, chosen: fn(SlabId) -> bool) {
        let theirs = owner.map_or(&[][..], |owner| &owner.buffers);
        self.buffers.resize(self.buffers.len().max(theirs.len()), None);
        for (index, own) in self.buffers.iter_mut().enumerate().filter(|&(index, _)| chosen(SlabId(index as u32))) {
            *own = theirs.get(index).cloned().flatten();
        }
    }

    pub(super) fn get(&self, place: Place) -> &Buffer {
        self.buffers[place.slab.0 as usize].as_ref().expect("the slab is allocated")
    }

    pub fn address(&self, place: Place) -> u64 {
        self.get(place).address + place.offset as u64
    }

    pub fn is_in_ram(&self, place: Place) -> bool {
        self.get(place).is_mapped()
    }

    /// Bytes in RAM that nothing is writing.
    pub fn bytes(&self, place: Place, bytes: usize) -> &[u8] {
        // SAFETY: writers keep to ranges that nothing else is using.
        unsafe { &*self.get(place).span(place.offset, bytes) }
    }

    /// The exchange extent, which no [`Writer`] touches, and the slabs again for other extents.
    pub fn exchange(&mut self, place: Place, bytes: usize) -> (&mut [u8], &Self) {
        // SAFETY: this borrows the back end's own slabs exclusively. A step reads a part of the extent only after the
        // submission that writes it, and writes one only before the submission that reads it.
        (unsafe { &mut *self.get(place).span(place.offset, bytes) }, self)
    }
}

impl Writer for Slabs {
    fn write(&self, place: Place, bytes: &[u8]) -> Result<(), Error> {
        let buffer = self.get(place);
        if !buffer.is_mapped() {
            return self.staging.upload(buffer, place.offset, bytes);
        }
        buffer.write(place.offset, bytes);
        Ok(())
    }

    fn read(&self, place: Place, out: &mut [u8]) -> Result<(), Error> {
        if !self.is_in_ram(place) {
            return self.staging.download(self.get(place), place.offset, out);
        }
        out.copy_from_slice(self.bytes(place, out.len()));
        Ok(())
    }
}
