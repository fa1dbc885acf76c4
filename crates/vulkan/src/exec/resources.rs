//! What all models on one GPU share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use outcore_ops::{Error, Place, SlabTable};

use crate::driver::{Buffer, Copier, Device, Pipelines, Staging};

pub struct Resources {
    pub slabs: SlabTable<Buffer>,
    pub staging: Staging,
    /// Copies between slabs, between steps.
    copier: Mutex<Copier>,
    pipelines: Mutex<Pipelines>,
    pub device: Arc<Device>,
}

impl Resources {
    pub fn new(device: Arc<Device>) -> Result<Self, Error> {
        let staging = Staging::new(&device)?;
        let copier = Mutex::new(Copier::new(&device)?);
        let pipelines = Mutex::new(Pipelines::new(&device, &staging)?);
        Ok(Self { slabs: SlabTable::default(), staging, copier, pipelines, device })
    }

    pub fn write(&self, place: Place, bytes: &[u8]) -> Result<(), Error> {
        self.staging.write(&self.slabs.get(place.slab), place.offset, bytes)
    }

    pub fn copier(&self) -> MutexGuard<'_, Copier> {
        self.copier.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn pipelines(&self) -> MutexGuard<'_, Pipelines> {
        self.pipelines.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
