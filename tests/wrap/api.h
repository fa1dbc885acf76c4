// One set of names for CUDA's driver and, with -DHIP, HIP's runtime. The types and prototypes are the makers' own.
#ifdef HIP
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#define EITHER(cuda, hip) hip
#else
#include <cuda.h>
#define EITHER(cuda, hip) cuda
#endif

// For the names that differ only in their prefix.
#define API(name) EITHER(cu##name, hip##name)

typedef EITHER(CUresult, hipError_t) Status;
typedef EITHER(CUdeviceptr, void *) Address;
typedef EITHER(CUstream, hipStream_t) Stream;
typedef EITHER(CUevent, hipEvent_t) Event;
typedef EITHER(CUgraph, hipGraph_t) Graph;
typedef EITHER(CUmodule, hipModule_t) Module;
typedef EITHER(CUfunction, hipFunction_t) Kernel;
typedef EITHER(CUmemoryPool, hipMemPool_t) Pool;
typedef EITHER(CUmemPool_attribute, hipMemPoolAttr) PoolAttribute;
typedef EITHER(CUmemGenericAllocationHandle, hipMemGenericAllocationHandle_t) Handle;
typedef EITHER(CUmemAllocationProp, hipMemAllocationProp) Properties;
typedef EITHER(CUmemAccessDesc, hipMemAccessDesc) Access;
typedef EITHER(CUmemAllocationHandleType, hipMemAllocationHandleType) HandleType;
typedef EITHER(CUpointer_attribute, hipPointer_attribute) Attribute;
typedef EITHER(CUipcMemHandle, hipIpcMemHandle_t) IpcHandle;
typedef EITHER(CUmemRangeHandleType, int) RangeHandleType;

#ifdef HIP
// From ROCm 7 on, which is newer than the header.
Status hipMemGetHandleForAddressRange(void *out, Address start, size_t size, RangeHandleType type, unsigned long long flags);
// The type of allocation that is hipMemAllocationTypeUncached there.
#define UNCACHED 0x40000000
#endif

#define NO_MEMORY EITHER(CUDA_ERROR_OUT_OF_MEMORY, hipErrorOutOfMemory)
#define PINNED EITHER(CU_MEM_ALLOCATION_TYPE_PINNED, hipMemAllocationTypePinned)
#define ON_DEVICE EITHER(CU_MEM_LOCATION_TYPE_DEVICE, hipMemLocationTypeDevice)
#define READ_WRITE EITHER(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, hipMemAccessFlagsProtReadWrite)
#define AS_FILE EITHER(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, hipMemHandleTypePosixFileDescriptor)
#define MEMORY_TYPE EITHER(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, HIP_POINTER_ATTRIBUTE_MEMORY_TYPE)
#define P2P_TOKENS EITHER(CU_POINTER_ATTRIBUTE_P2P_TOKENS, HIP_POINTER_ATTRIBUTE_P2P_TOKENS)
#define SYNC_MEMOPS EITHER(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, HIP_POINTER_ATTRIBUTE_SYNC_MEMOPS)
#define BUFFER_ID EITHER(CU_POINTER_ATTRIBUTE_BUFFER_ID, HIP_POINTER_ATTRIBUTE_BUFFER_ID)
#define RANGE_SIZE EITHER(CU_POINTER_ATTRIBUTE_RANGE_SIZE, HIP_POINTER_ATTRIBUTE_RANGE_SIZE)
#define LEGACY_IPC EITHER(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, HIP_POINTER_ATTRIBUTE_IS_LEGACY_HIP_IPC_CAPABLE)
#define POOL_RESERVED EITHER(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, hipMemPoolAttrReservedMemCurrent)
#define POOL_USED EITHER(CU_MEMPOOL_ATTR_USED_MEM_CURRENT, hipMemPoolAttrUsedMemCurrent)
#define POOL_MOST_USED EITHER(CU_MEMPOOL_ATTR_USED_MEM_HIGH, hipMemPoolAttrUsedMemHigh)
// HIP has a number for the host from ROCm 7 on.
#define ON_HOST EITHER(CU_MEM_LOCATION_TYPE_HOST_NUMA, 2)
#define DEVICE_MEMORY EITHER(CU_MEMORYTYPE_DEVICE, hipMemoryTypeDevice)
#define HOST_MEMORY EITHER(CU_MEMORYTYPE_HOST, hipMemoryTypeHost)
