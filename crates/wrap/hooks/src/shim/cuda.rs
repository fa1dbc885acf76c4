//! The functions of CUDA's driver that the library exports.

use super::entry::{self, Entry, Symbol, exports};
use super::{CUDA, contexts, handles, heap, pools, queries, sharing, teardown};

exports! {
    CUDA;
    entry::look_up => cuGetProcAddress cuGetProcAddress_v2;
    heap::allocate => cuMemAlloc_v2;
    heap::allocate_rows => cuMemAllocPitch_v2;
    heap::free => cuMemFree_v2;
    heap::enable_peer => cuCtxEnablePeerAccess;
    heap::open_pool => cuMemPoolSetAccess;
    pools::allocate => cuMemAllocAsync cuMemAllocAsync_ptsz;
    pools::allocate_from => cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz;
    pools::free => cuMemFreeAsync cuMemFreeAsync_ptsz;
    pools::create => cuMemPoolCreate;
    pools::trim_pool => cuMemPoolTrimTo;
    pools::attribute => cuMemPoolGetAttribute;
    pools::set_attribute => cuMemPoolSetAttribute;
    handles::create => cuMemCreate;
    handles::release => cuMemRelease;
    handles::map => cuMemMap;
    handles::unmap => cuMemUnmap;
    handles::set_access => cuMemSetAccess;
    handles::retain => cuMemRetainAllocationHandle;
    handles::properties => cuMemGetAllocationPropertiesFromHandle;
    handles::export::<1> => cuMemExportToShareableHandle;
    handles::export::<2> => cuMulticastBindMem;
    handles::export::<3> => cuMulticastBindMem_v2;
    queries::memory_info => cuMemGetInfo_v2;
    queries::total::<0> => cuDeviceTotalMem_v2;
    queries::address_range => cuMemGetAddressRange_v2;
    queries::attribute => cuPointerGetAttribute;
    queries::attributes => cuPointerGetAttributes;
    sharing::device_attribute => cuDeviceGetAttribute;
    sharing::set_attribute => cuPointerSetAttribute;
    sharing::share_allocation => cuIpcGetMemHandle;
    sharing::share_range::<1> => cuMemGetHandleForAddressRange;
    sharing::share_range::<2> => cuMulticastBindAddr;
    sharing::share_range::<3> => cuMulticastBindAddr_v2;
    contexts::enter => cuCtxCreate cuCtxCreate_v2 cuCtxCreate_v3 cuCtxCreate_v4;
    contexts::begin_capture => cuStreamBeginCapture cuStreamBeginCaptureToGraph cuStreamBeginCaptureToGraph_ptsz
        cuStreamBeginCapture_ptsz cuStreamBeginCapture_v2 cuStreamBeginCapture_v2_ptsz;
    contexts::end_capture => cuStreamEndCapture cuStreamEndCapture_ptsz;
    contexts::destroy_stream => cuStreamDestroy_v2;
    contexts::retain_primary => cuDevicePrimaryCtxRetain;
    contexts::attach => cuCtxAttach;
    contexts::create_green => cuGreenCtxCreate;
    teardown::release_primary => cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2;
    teardown::reset_primary => cuDevicePrimaryCtxReset cuDevicePrimaryCtxReset_v2;
    teardown::destroy => cuCtxDestroy cuCtxDestroy_v2;
    teardown::detach => cuCtxDetach;
    teardown::destroy_green => cuGreenCtxDestroy;
    contexts::work => cuGraphAddBatchMemOpNode cuGraphAddMemcpyNode cuGraphAddMemsetNode cuGraphAddNode
        cuGraphAddNode_v2 cuGraphBatchMemOpNodeSetParams cuGraphExecBatchMemOpNodeSetParams
        cuGraphExecMemcpyNodeSetParams cuGraphExecMemsetNodeSetParams cuGraphExecNodeSetParams cuGraphExecUpdate
        cuGraphExecUpdate_v2 cuGraphInstantiate cuGraphInstantiateWithFlags cuGraphInstantiateWithParams
        cuGraphInstantiateWithParams_ptsz cuGraphInstantiate_v2 cuGraphLaunch cuGraphLaunch_ptsz
        cuGraphMemcpyNodeSetParams cuGraphMemsetNodeSetParams cuGraphNodeSetParams cuGraphUpload cuGraphUpload_ptsz
        cuLaunch cuLaunchCooperativeKernel cuLaunchCooperativeKernelMultiDevice cuLaunchCooperativeKernel_ptsz
        cuLaunchGrid cuLaunchGridAsync cuLaunchKernel cuLaunchKernelEx cuLaunchKernelEx_ptsz cuLaunchKernel_ptsz
        cuMemBatchDecompressAsync cuMemBatchDecompressAsync_ptsz cuMemGetAccess cuMemcpy cuMemcpy2D cuMemcpy2DAsync
        cuMemcpy2DAsync_v2 cuMemcpy2DAsync_v2_ptsz cuMemcpy2DUnaligned cuMemcpy2DUnaligned_v2
        cuMemcpy2DUnaligned_v2_ptds cuMemcpy2D_v2 cuMemcpy2D_v2_ptds cuMemcpy3D cuMemcpy3DAsync cuMemcpy3DAsync_v2
        cuMemcpy3DAsync_v2_ptsz cuMemcpy3DBatchAsync cuMemcpy3DBatchAsync_ptsz cuMemcpy3DBatchAsync_v2
        cuMemcpy3DBatchAsync_v2_ptsz cuMemcpy3DPeer cuMemcpy3DPeerAsync cuMemcpy3DPeerAsync_ptsz cuMemcpy3DPeer_ptds
        cuMemcpy3DWithAttributesAsync cuMemcpy3DWithAttributesAsync_ptsz cuMemcpy3D_v2 cuMemcpy3D_v2_ptds cuMemcpyAsync
        cuMemcpyAsync_ptsz cuMemcpyAtoA cuMemcpyAtoA_v2 cuMemcpyAtoA_v2_ptds cuMemcpyAtoD cuMemcpyAtoD_v2
        cuMemcpyAtoD_v2_ptds cuMemcpyAtoH cuMemcpyAtoHAsync cuMemcpyAtoHAsync_v2 cuMemcpyAtoHAsync_v2_ptsz
        cuMemcpyAtoH_v2 cuMemcpyAtoH_v2_ptds cuMemcpyBatchAsync cuMemcpyBatchAsync_ptsz cuMemcpyBatchAsync_v2
        cuMemcpyBatchAsync_v2_ptsz cuMemcpyDtoA cuMemcpyDtoA_v2 cuMemcpyDtoA_v2_ptds cuMemcpyDtoD cuMemcpyDtoDAsync
        cuMemcpyDtoDAsync_v2 cuMemcpyDtoDAsync_v2_ptsz cuMemcpyDtoD_v2 cuMemcpyDtoD_v2_ptds cuMemcpyDtoH
        cuMemcpyDtoHAsync cuMemcpyDtoHAsync_v2 cuMemcpyDtoHAsync_v2_ptsz cuMemcpyDtoH_v2 cuMemcpyDtoH_v2_ptds
        cuMemcpyHtoA cuMemcpyHtoAAsync cuMemcpyHtoAAsync_v2 cuMemcpyHtoAAsync_v2_ptsz cuMemcpyHtoA_v2
        cuMemcpyHtoA_v2_ptds cuMemcpyHtoD cuMemcpyHtoDAsync cuMemcpyHtoDAsync_v2 cuMemcpyHtoDAsync_v2_ptsz
        cuMemcpyHtoD_v2 cuMemcpyHtoD_v2_ptds cuMemcpyPeer cuMemcpyPeerAsync cuMemcpyPeerAsync_ptsz cuMemcpyPeer_ptds
        cuMemcpyWithAttributesAsync cuMemcpyWithAttributesAsync_ptsz cuMemcpy_ptds cuMemsetD16 cuMemsetD16Async
        cuMemsetD16Async_ptsz cuMemsetD16_v2 cuMemsetD16_v2_ptds cuMemsetD2D16 cuMemsetD2D16Async
        cuMemsetD2D16Async_ptsz cuMemsetD2D16_v2 cuMemsetD2D16_v2_ptds cuMemsetD2D32 cuMemsetD2D32Async
        cuMemsetD2D32Async_ptsz cuMemsetD2D32_v2 cuMemsetD2D32_v2_ptds cuMemsetD2D8 cuMemsetD2D8Async
        cuMemsetD2D8Async_ptsz cuMemsetD2D8_v2 cuMemsetD2D8_v2_ptds cuMemsetD32 cuMemsetD32Async cuMemsetD32Async_ptsz
        cuMemsetD32_v2 cuMemsetD32_v2_ptds cuMemsetD8 cuMemsetD8Async cuMemsetD8Async_ptsz cuMemsetD8_v2
        cuMemsetD8_v2_ptds cuStreamBatchMemOp cuStreamBatchMemOp_ptsz cuStreamBatchMemOp_v2
        cuStreamBatchMemOp_v2_ptsz cuStreamWaitValue32 cuStreamWaitValue32_ptsz cuStreamWaitValue32_v2
        cuStreamWaitValue32_v2_ptsz cuStreamWaitValue64 cuStreamWaitValue64_ptsz cuStreamWaitValue64_v2
        cuStreamWaitValue64_v2_ptsz cuStreamWriteValue32 cuStreamWriteValue32_ptsz cuStreamWriteValue32_v2
        cuStreamWriteValue32_v2_ptsz cuStreamWriteValue64 cuStreamWriteValue64_ptsz cuStreamWriteValue64_v2
        cuStreamWriteValue64_v2_ptsz cuTensorMapEncodeIm2col cuTensorMapEncodeIm2colWide cuTensorMapEncodeTiled
        cuTensorMapReplaceAddress cuTexObjectCreate cuTexRefSetAddress cuTexRefSetAddress2D cuTexRefSetAddress2D_v2
        cuTexRefSetAddress2D_v3 cuTexRefSetAddress_v2;
}
