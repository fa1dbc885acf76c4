//! Settles which of a GPU's kernels a runner uses, by the self-check.

use outcore_cpu::Cpu;
use outcore_memory::Rates;
use outcore_ops::Error::{DriverFull, OutOfMemory};
use outcore_ops::Tier;
use outcore_ops::probe::Probe;
use outcore_vulkan::{Features, Gpu};

use super::model_runner::ModelRunner;
use crate::derived_file::{DerivedFile, Kind};
use crate::error::{Error, cause_of};
use crate::notice::Notice;
use crate::options::Device;
use crate::runtime::ModelDevice;
use crate::runtime::calibration::Room;
use crate::runtime::model_check::ModelCheck;
use crate::runtime::self_check::{SelfCheck, settle};

impl ModelRunner {
    /// If no kernels work and the device was not asked for, the runner moves to the CPU. Either way it must then plan
    /// again. The model's own pipelines are checked only if they are worth compiling ahead.
    pub fn check_kernels(&mut self, even_in_software: bool) -> Result<(), Error> {
        let Some(gpu) = self.device.gpu.clone() else { return Ok(()) };
        let cpu = Cpu::new(self.options.isa(), 1)?;
        let check = SelfCheck::new(Probe::like(self.model.whole_graph()), &cpu)?;
        // The check runs in room that is free, before the weights take it.
        self.lease.resize(self.lease.offer().reach().max(self.lease.held())).ok();
        let room = self.gpu_to_warm(even_in_software).map(|_| self.room_to_measure());
        let mut notices = Vec::new();
        let settled = settle(gpu.features(), &mut notices, |features: Features| {
            let gpu = gpu.with_features(features);
            match (check.fault(&gpu, Tier::Ram, features.float_matrices)?, room) {
                (None, Some(room)) => self.fault_in_own_pipelines(&gpu, &cpu, room),
                (fault, _) => Ok(fault),
            }
        });
        self.lease.shrink_to(self.current.share);
        self.notices.append(&mut notices);
        match settled {
            Ok(features) => self.device = ModelDevice::gpu(gpu.with_features(features)),
            Err(error) if self.options.device == Device::Auto => {
                self.notices.push(Notice::GpuFailed { name: gpu.description().name.clone(), cause: cause_of(&error) });
                self.leave_other_cards();
                self.runtime.cpu().set_threads(self.cpu_threads)?;
                self.device = ModelDevice::cpu(self.runtime.cpu());
                self.lease = self.runtime.lease(&self.device, self.limit);
                self.current.inputs.rates = Rates::default();
            }
            Err(Error::SelfCheck { cause }) => {
                return Err(Error::SelfCheck { cause: format!("on {}, {cause}", gpu.description()) });
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// A pass is kept in the cache's folder, so that a model is checked once on each driver.
    fn fault_in_own_pipelines(&self, gpu: &Gpu, cpu: &Cpu, room: Room) -> Result<Option<String>, outcore_ops::Error> {
        let layout = &self.plan().layout;
        let limits = layout.prefill.as_ref().unwrap_or(&layout.decode).limits;
        let Some(check) = ModelCheck::new(self.model.whole_graph(), limits, gpu, room) else { return Ok(None) };
        let card = gpu.description();
        let version = env!("CARGO_PKG_VERSION");
        let key = format!("{version}; {card}; {}; {}; {}; {}", card.driver, gpu.features(), Gpu::KERNELS, check.key());
        let pass = self.options.cache_dir.as_deref().map(|folder| DerivedFile::new(folder, Kind::SelfChecks, &key));
        if pass.as_ref().and_then(DerivedFile::read).is_some() {
            return Ok(None);
        }
        match check.reference(cpu).and_then(|it| check.fault(&it, gpu, gpu.features().float_matrices)) {
            Ok(None) => _ = pass.map(|pass| pass.write(&[])),
            // The load meets the same refusal, and plans round it.
            Err(OutOfMemory { .. } | DriverFull(_)) => {}
            outcome => return outcome,
        }
        Ok(None)
    }
}
