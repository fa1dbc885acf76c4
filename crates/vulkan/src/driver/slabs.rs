//! Buffers by their ids.

use std::sync::Arc;

use outcore_ops::{Error, Place, SlabId, SlabTable, Tier, Writer};

use super::{Buffer, Device, Staging};

#[derive(Clone)]
pub struct Slabs {
    device: Arc<Device>,
    buffers: SlabTable<Buffer>,
    pub(super) staging: Arc<Staging>,
}

impl Slabs {
    pub fn new(device: &Arc<Device>) -> Result<Self, Error> {
        Ok(Self { device: device.clone(), buffers: SlabTable::default(), staging: Arc::new(Staging::new(device)?) })
    }

    pub fn allocate(&mut self, slab: SlabId, tier: Tier, bytes: usize) -> Result<(), Error> {
        self.buffers.insert(slab, Buffer::new(&self.device, tier, bytes)?);
        Ok(())
    }

    pub fn release(&mut self, slab: SlabId) {
        self.buffers.remove(slab);
    }

    /// Has no slabs, and copies through the same buffers.
    pub fn sibling(&self) -> Self {
        Self { buffers: SlabTable::default(), ..self.clone() }
    }

    pub fn borrow(&mut self, owner: Option<&Self>, chosen: fn(SlabId) -> bool) {
        self.buffers.borrow(owner.map(|owner| &owner.buffers), chosen);
    }

    pub(super) fn get(&self, place: Place) -> &Buffer {
        self.buffers.get(place.slab)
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
