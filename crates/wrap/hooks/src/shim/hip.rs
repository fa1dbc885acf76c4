//! The functions of HIP's runtime that the library exports.

use super::entry::{self, Entry, Symbol, exports};
use super::{HIP, contexts, handles, heap, pools, queries, sharing, teardown};

exports! {
    HIP;
    entry::look_up => hipGetProcAddress;
    heap::allocate => hipMalloc;
    heap::allocate_with_flags => hipExtMallocWithFlags;
    heap::allocate_rows => hipMallocPitch hipMemAllocPitch;
    heap::allocate_volume => hipMalloc3D;
    heap::free => hipFree;
    heap::enable_peer => hipDeviceEnablePeerAccess;
    heap::open_pool => hipMemPoolSetAccess;
    pools::allocate => hipMallocAsync;
    pools::allocate_from => hipMallocFromPoolAsync;
    pools::free => hipFreeAsync;
    pools::create => hipMemPoolCreate;
    pools::trim_pool => hipMemPoolTrimTo;
    pools::attribute => hipMemPoolGetAttribute;
    pools::set_attribute => hipMemPoolSetAttribute;
    handles::create => hipMemCreate;
    handles::release => hipMemRelease;
    handles::map => hipMemMap;
    handles::unmap => hipMemUnmap;
    handles::free_addresses => hipMemAddressFree;
    handles::set_access => hipMemSetAccess;
    handles::retain => hipMemRetainAllocationHandle;
    handles::properties => hipMemGetAllocationPropertiesFromHandle;
    handles::export::<1> => hipMemExportToShareableHandle;
    queries::memory_info => hipMemGetInfo;
    queries::total::<0> => hipDeviceTotalMem;
    queries::total::<32> => hipGetDeviceProperties hipGetDevicePropertiesR0000;
    queries::total::<36> => hipGetDevicePropertiesR0600;
    queries::address_range => hipMemGetAddressRange;
    queries::attribute => hipPointerGetAttribute;
    queries::attributes => hipDrvPointerGetAttributes;
    queries::attribute_structure => hipPointerGetAttributes;
    sharing::set_attribute => hipPointerSetAttribute;
    sharing::share_allocation => hipIpcGetMemHandle;
    sharing::share_range::<1> => hipMemGetHandleForAddressRange;
    contexts::enter => hipSetDevice hipCtxSetCurrent hipCtxPushCurrent;
    contexts::begin_capture => hipStreamBeginCapture hipStreamBeginCaptureToGraph hipStreamBeginCapture_spt;
    contexts::end_capture => hipStreamEndCapture hipStreamEndCapture_spt;
    contexts::destroy_stream => hipStreamDestroy;
    teardown::reset_current => hipDeviceReset;
    contexts::work => _Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j
        _Z24hipHccModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_ hipBindTexture
        hipBindTexture2D hipCreateTextureObject hipDrvGraphAddMemcpyNode hipDrvGraphAddMemsetNode
        hipDrvGraphExecMemcpyNodeSetParams hipDrvGraphExecMemsetNodeSetParams hipDrvGraphMemcpyNodeSetParams
        hipDrvMemcpy2DUnaligned hipDrvMemcpy3D hipDrvMemcpy3DAsync hipExtLaunchKernel hipExtLaunchMultiKernelMultiDevice
        hipExtModuleLaunchKernel hipGraphAddMemcpyNode hipGraphAddMemcpyNode1D hipGraphAddMemcpyNodeFromSymbol
        hipGraphAddMemcpyNodeToSymbol hipGraphAddMemsetNode hipGraphAddNode hipGraphExecMemcpyNodeSetParams
        hipGraphExecMemcpyNodeSetParams1D hipGraphExecMemcpyNodeSetParamsFromSymbol
        hipGraphExecMemcpyNodeSetParamsToSymbol hipGraphExecMemsetNodeSetParams hipGraphExecNodeSetParams
        hipGraphExecUpdate hipGraphInstantiate hipGraphInstantiateWithFlags hipGraphInstantiateWithParams hipGraphLaunch
        hipGraphLaunch_spt hipGraphMemcpyNodeSetParams hipGraphMemcpyNodeSetParams1D
        hipGraphMemcpyNodeSetParamsFromSymbol hipGraphMemcpyNodeSetParamsToSymbol hipGraphMemsetNodeSetParams
        hipGraphUpload hipHccModuleLaunchKernel hipLaunchByPtr hipLaunchCooperativeKernel
        hipLaunchCooperativeKernelMultiDevice hipLaunchCooperativeKernel_spt hipLaunchKernel hipLaunchKernel_spt
        hipMemGetAccess hipMemPtrGetInfo hipMemcpy hipMemcpy2D hipMemcpy2DArrayToArray hipMemcpy2DAsync
        hipMemcpy2DAsync_spt hipMemcpy2DFromArray hipMemcpy2DFromArrayAsync hipMemcpy2DFromArrayAsync_spt
        hipMemcpy2DFromArray_spt hipMemcpy2DToArray hipMemcpy2DToArrayAsync hipMemcpy2DToArrayAsync_spt
        hipMemcpy2DToArray_spt hipMemcpy2D_spt hipMemcpy3D hipMemcpy3DAsync hipMemcpy3DAsync_spt hipMemcpy3D_spt
        hipMemcpyAsync hipMemcpyAsync_spt hipMemcpyAtoA hipMemcpyAtoD hipMemcpyAtoH hipMemcpyAtoHAsync hipMemcpyDtoA
        hipMemcpyDtoD hipMemcpyDtoDAsync hipMemcpyDtoH hipMemcpyDtoHAsync hipMemcpyFromArray hipMemcpyFromArray_spt
        hipMemcpyFromSymbol hipMemcpyFromSymbolAsync hipMemcpyFromSymbolAsync_spt hipMemcpyFromSymbol_spt hipMemcpyHtoA
        hipMemcpyHtoAAsync hipMemcpyHtoD hipMemcpyHtoDAsync hipMemcpyParam2D hipMemcpyParam2DAsync hipMemcpyPeer
        hipMemcpyPeerAsync hipMemcpyToArray hipMemcpyToSymbol hipMemcpyToSymbolAsync hipMemcpyToSymbolAsync_spt
        hipMemcpyToSymbol_spt hipMemcpyWithStream hipMemcpy_spt hipMemset hipMemset2D hipMemset2DAsync
        hipMemset2DAsync_spt hipMemset2D_spt hipMemset3D hipMemset3DAsync hipMemset3DAsync_spt hipMemset3D_spt
        hipMemsetAsync hipMemsetAsync_spt hipMemsetD16 hipMemsetD16Async hipMemsetD32 hipMemsetD32Async hipMemsetD8
        hipMemsetD8Async hipMemset_spt hipModuleLaunchCooperativeKernel hipModuleLaunchCooperativeKernelMultiDevice
        hipModuleLaunchKernel hipStreamWaitValue32 hipStreamWaitValue64 hipStreamWriteValue32
        hipStreamWriteValue64 hipTexObjectCreate hipTexRefSetAddress hipTexRefSetAddress2D;
    // Newer than the runtime whose exports the tests compare.
    contexts::work => hipDrvLaunchKernelEx hipLaunchKernelExC hipMemcpy3DBatchAsync hipMemcpy3DPeer hipMemcpy3DPeerAsync
        hipMemcpyBatchAsync hipMemsetD2D16 hipMemsetD2D16Async hipMemsetD2D32 hipMemsetD2D32Async hipMemsetD2D8
        hipMemsetD2D8Async hipStreamBatchMemOp;
}
