//! The calls that the shims make themselves, and the structures of those. Both APIs lay these out alike.

use std::ptr;

use outcore_residency::{Error, Result};
use outcore_system::Bytes;

use super::entry::{Symbol, invoke};
use super::{Api, Maker, NOT_SUPPORTED, OUT_OF_MEMORY, SUCCESS};

pub struct Function([Symbol; 2]);

macro_rules! functions {
    ($($name:ident = $cuda:literal $hip:literal;)*) => {
        $(pub static $name: Function = Function([Symbol::new(concat!($cuda, "\0")), Symbol::new(concat!($hip, "\0"))]);)*
    };
}

// A dash is a function that the API lacks.
functions! {
    CURRENT_CONTEXT = "cuCtxGetCurrent" "-";
    SET_CONTEXT = "cuCtxSetCurrent" "hipSetDevice";
    CURRENT_DEVICE = "cuCtxGetDevice" "hipGetDevice";
    RETAIN_PRIMARY = "cuDevicePrimaryCtxRetain" "-";
    RELEASE_PRIMARY = "cuDevicePrimaryCtxRelease_v2" "-";
    PRIMARY_STATE = "cuDevicePrimaryCtxGetState" "-";
    CONTEXT_OF_GREEN = "cuCtxFromGreenCtx" "-";
    CONTEXT_FLAGS = "cuCtxGetFlags" "-";
    SET_CONTEXT_FLAGS = "cuCtxSetFlags" "-";
    POINTER_ATTRIBUTE = "cuPointerGetAttribute" "hipPointerGetAttribute";
    ATTRIBUTE = "cuDeviceGetAttribute" "-";
    SET_LIMIT = "cuCtxSetLimit" "-";
    CLEAR_ERROR = "-" "hipGetLastError";
    SYNCHRONIZE = "cuCtxSynchronize" "hipDeviceSynchronize";
    MEMORY_INFO = "cuMemGetInfo_v2" "hipMemGetInfo";
    ALLOCATE = "cuMemAlloc_v2" "hipMalloc";
    FREE = "cuMemFree_v2" "hipFree";
    ALLOCATE_HOST = "cuMemHostAlloc" "hipHostMalloc";
    FREE_HOST = "cuMemFreeHost" "hipHostFree";
    RESERVE = "cuMemAddressReserve" "hipMemAddressReserve";
    UNRESERVE = "cuMemAddressFree" "hipMemAddressFree";
    CREATE = "cuMemCreate" "hipMemCreate";
    RELEASE = "cuMemRelease" "hipMemRelease";
    GRANULARITY = "cuMemGetAllocationGranularity" "hipMemGetAllocationGranularity";
    MAP = "cuMemMap" "hipMemMap";
    UNMAP = "cuMemUnmap" "hipMemUnmap";
    SET_ACCESS = "cuMemSetAccess" "hipMemSetAccess";
    TO_HOST = "cuMemcpyDtoHAsync_v2" "hipMemcpyDtoHAsync";
    TO_DEVICE = "cuMemcpyHtoDAsync_v2" "hipMemcpyHtoDAsync";
    ON_DEVICE = "cuMemcpyDtoDAsync_v2" "hipMemcpyDtoDAsync";
    COPY_ROWS = "-" "hipMemcpy2DAsync";
    FILL_ROWS = "-" "hipMemset2DAsync";
    CREATE_STREAM = "cuStreamCreate" "hipStreamCreateWithFlags";
    DESTROY_STREAM = "cuStreamDestroy_v2" "hipStreamDestroy";
    FINISH_STREAM = "cuStreamSynchronize" "hipStreamSynchronize";
    STREAM_CONTEXT = "cuStreamGetCtx" "hipStreamGetDevice";
    IS_CAPTURING = "cuStreamIsCapturing" "hipStreamIsCapturing";
    WAIT_FOR_EVENT = "cuStreamWaitEvent" "hipStreamWaitEvent";
    CREATE_EVENT = "cuEventCreate" "hipEventCreateWithFlags";
    DESTROY_EVENT = "cuEventDestroy_v2" "hipEventDestroy";
    RECORD_EVENT = "cuEventRecord" "hipEventRecord";
    QUERY_EVENT = "cuEventQuery" "hipEventQuery";
    FINISH_EVENT = "cuEventSynchronize" "hipEventSynchronize";
    DEFAULT_POOL = "cuDeviceGetDefaultMemPool" "hipDeviceGetDefaultMemPool";
    CURRENT_POOL = "cuDeviceGetMemPool" "hipDeviceGetMemPool";
}

pub const PINNED: u32 = 1;
pub const ON_A_DEVICE: u32 = 1;
pub const READ_WRITE: u64 = 3;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

/// `CUmemAllocationProp`. Those of a pool start in the same way, up to the location.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Properties {
    pub kind: u32,
    pub handle_types: u32,
    pub location: Location,
    pub windows: u64,
    pub compression: u8,
    pub rdma: u8,
    pub usage: u16,
    /// In HIP this is padding.
    pub reserved: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Access {
    pub location: Location,
    pub flags: u32,
}

/// An argument that points to `value`.
pub fn pointer<T: ?Sized>(value: &T) -> u64 {
    ptr::from_ref(value).cast::<u8>().expose_provenance() as u64
}

pub fn out<T>(value: &mut T) -> u64 {
    ptr::from_mut(value).expose_provenance() as u64
}

impl Api {
    pub unsafe fn call(&self, function: &Function, arguments: &[u64]) -> Result<()> {
        let symbol = &function.0[self.maker as usize];
        // SAFETY: the caller's arguments suit the function.
        let code = symbol.address(self).map_or(NOT_SUPPORTED, |address| unsafe { invoke(address, arguments) });
        if code == SUCCESS {
            return Ok(());
        }
        // HIP would give this error to the program's next check.
        if let Some(clear) = (self.maker == Maker::Amd).then(|| CLEAR_ERROR.0[1].address(self)).flatten() {
            // SAFETY: it takes nothing.
            unsafe { invoke(clear, &[]) };
        }
        Err(if code == OUT_OF_MEMORY {
            Error::NoRoom(Bytes::ZERO)
        } else {
            Error::Driver { call: symbol.name(), code }
        })
    }

    /// Calls a function whose first argument is where it puts its result.
    pub unsafe fn get<T: Default>(&self, function: &Function, arguments: &[u64]) -> Result<T> {
        let mut result = T::default();
        let mut all = [0; 5];
        all[1..=arguments.len()].copy_from_slice(arguments);
        all[0] = out(&mut result);
        // SAFETY: the caller's arguments and type suit the function.
        unsafe { self.call(function, &all) }.map(|()| result)
    }

    pub fn is_capturing(&self, stream: u64) -> bool {
        let mut status = 0_u32;
        // SAFETY: the driver checks the stream.
        unsafe { self.call(&IS_CAPTURING, &[stream, out(&mut status)]) }.is_ok() && status != 0
    }
}
