//! Finds the loader and lists its devices.

use std::ffi::{CStr, c_void};
use std::sync::{Mutex, OnceLock};

use ash::{ext, vk};
use outcore_ops::Error;

use super::failed;
use crate::Description;

/// Every Vulkan device, usable or not. An error says why there is no Vulkan at all.
pub fn devices() -> Result<Vec<Description>, Error> {
    // Drivers stay loaded for as long as the first instance lives. NVIDIA's is gone for good once it has been unloaded
    // some dozens of times.
    static FIRST: OnceLock<Instance> = OnceLock::new();
    let instance = Instance::new()?;
    let found = instance.physical()?.into_iter().enumerate().map(|(index, device)| instance.describe(index, device));
    let found = found.collect();
    FIRST.get_or_init(|| instance);
    Ok(found)
}

pub struct Instance {
    pub entry: ash::Entry,
    pub raw: ash::Instance,
    messenger: Option<vk::DebugUtilsMessengerEXT>,
    /// The first error that a validation layer reported. Boxed, since the messenger holds its address.
    complaint: Box<Mutex<Option<String>>>,
}

impl Instance {
    pub fn new() -> Result<Self, Error> {
        // SAFETY: the system's Vulkan loader has no requirements on being loaded, and `entry` outlives its uses.
        let entry = unsafe { ash::Entry::load() }.map_err(|_| {
            Error::Device(
                "no Vulkan loader is installed\n  install your card's Vulkan driver, and on Linux libvulkan1".into(),
            )
        })?;
        // SAFETY: no layer is named.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) }.unwrap_or_default();
        let listens = has(&offered, ext::debug_utils::NAME);
        let extensions = Vec::from_iter(listens.then_some(ext::debug_utils::NAME.as_ptr()));
        let application = vk::ApplicationInfo::default().application_name(c"outcore").api_version(vk::API_VERSION_1_3);
        let info =
            vk::InstanceCreateInfo::default().application_info(&application).enabled_extension_names(&extensions);
        // SAFETY: the extension is on offer.
        let raw = unsafe { entry.create_instance(&info, None) }.map_err(|result| match result {
            vk::Result::ERROR_INCOMPATIBLE_DRIVER => no_driver(),
            _ => failed(None, "start")(result),
        })?;

        let complaint = Box::<Mutex<Option<String>>>::default();
        let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(vk::DebugUtilsMessageSeverityFlagsEXT::ERROR)
            .message_type(vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION)
            .pfn_user_callback(Some(note_complaint))
            .user_data(std::ptr::from_ref(&*complaint).cast_mut().cast());
        // SAFETY: the extension is enabled, and the messenger is destroyed before `complaint`.
        let listen =
            || unsafe { ext::debug_utils::Instance::new(&entry, &raw).create_debug_utils_messenger(&info, None) };
        let messenger = listens.then(listen).and_then(Result::ok);
        Ok(Self { entry, raw, messenger, complaint })
    }

    /// Fails once a validation layer has reported an error, so that no test can pass over one.
    pub fn check(&self) -> Result<(), Error> {
        let complaint = self.complaint.lock().unwrap();
        complaint.as_ref().map_or(Ok(()), |text| Err(Error::Device(format!("Vulkan validation failed: {text}"))))
    }

    pub fn physical(&self) -> Result<Vec<vk::PhysicalDevice>, Error> {
        // SAFETY: the instance is alive.
        match unsafe { self.raw.enumerate_physical_devices() } {
            Ok(devices) if !devices.is_empty() => Ok(devices),
            Ok(_) | Err(vk::Result::ERROR_INITIALIZATION_FAILED) => Err(no_driver()),
            Err(result) => Err(failed(None, "list its devices")(result)),
        }
    }

    pub fn extensions(&self, device: vk::PhysicalDevice) -> Vec<vk::ExtensionProperties> {
        // SAFETY: the device is this instance's.
        unsafe { self.raw.enumerate_device_extension_properties(device) }.unwrap_or_default()
    }

    /// One structure of a device's properties, which its version or extensions must include.
    pub fn properties<T: vk::ExtendsPhysicalDeviceProperties2 + Default>(&self, device: vk::PhysicalDevice) -> T {
        let mut found = T::default();
        let mut chain = vk::PhysicalDeviceProperties2::default().push_next(&mut found);
        // SAFETY: the chain is well formed, and a driver skips a structure that it does not know.
        unsafe { self.raw.get_physical_device_properties2(device, &mut chain) };
        found
    }

    pub fn features<T: vk::ExtendsPhysicalDeviceFeatures2 + Default>(&self, device: vk::PhysicalDevice) -> T {
        let mut found = T::default();
        let mut chain = vk::PhysicalDeviceFeatures2::default().push_next(&mut found);
        // SAFETY: as in `properties`.
        unsafe { self.raw.get_physical_device_features2(device, &mut chain) };
        found
    }

    pub fn families(&self, device: vk::PhysicalDevice) -> Vec<vk::QueueFamilyProperties> {
        // SAFETY: the device is this instance's.
        unsafe { self.raw.get_physical_device_queue_family_properties(device) }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: a device owns its instance, and is destroyed first.
        unsafe {
            if let Some(messenger) = self.messenger {
                ext::debug_utils::Instance::new(&self.entry, &self.raw).destroy_debug_utils_messenger(messenger, None);
            }
            self.raw.destroy_instance(None);
        }
    }
}

pub fn has(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

pub fn text<E>(name: Result<&CStr, E>) -> String {
    name.unwrap_or_default().to_string_lossy().into_owned()
}

fn no_driver() -> Error {
    Error::Device("the Vulkan loader found no device\n  install your card's Vulkan driver".into())
}

unsafe extern "system" fn note_complaint(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT,
    complaint: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes a valid message, and the pointer that `Instance::new` gave it.
    let (message, complaint) = unsafe { ((*data).message_as_c_str(), &*complaint.cast::<Mutex<Option<String>>>()) };
    complaint.lock().unwrap().get_or_insert_with(|| text(message.ok_or(())));
    vk::FALSE
}
