"""What programs count on in CUDA's driver, and `wrap` must keep. It needs only Python, so it runs on a real card too:

    python3 tests/wrap/cuda_cases.py target/release/outcore

Each case runs twice. The run without `wrap` shows that the driver behaves as the case and the mock assume.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint, c_uint64

MIB = 1 << 20
VRAM, RAM = 32 * MIB, 96 * MIB
# The exit status of a case for which the machine lacks a library.
LACKING = 3

# From cuda.h.
NON_BLOCKING = 1
HOST_MEMORY, DEVICE_MEMORY = 1, 2
ON_A_DEVICE = 1
POINTER_MEMORY_TYPE, POINTER_SYNC_MEMOPS, POINTER_LEGACY_IPC = 2, 6, 10
CONTEXT_SYNC_MEMOPS = 0x80
POOL_RESERVED, POOL_MOST_RESERVED, POOL_USED, POOL_MOST_USED = 5, 6, 7, 8
SM_RESOURCE = 1
GREEN_DEFAULT_STREAM = 1
FILE_DESCRIPTOR = 1


class Driver:
    """Calls the driver's functions by name. Integers are passed as 64 bits, and a failure is an exception."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")

    def status(self, name, *arguments):
        return getattr(self.library, name)(*[c_uint64(it) if isinstance(it, int) else it for it in arguments])

    def call(self, name, *arguments):
        status = self.status(name, *arguments)
        assert status == 0, f"{name} failed with {status}"

    def get(self, name, *arguments):
        """For a function whose first argument is where it puts its result."""
        result = c_uint64()
        self.call(name, byref(result), *arguments)
        return result.value

    def start(self):
        self.call("cuInit", 0)
        primary = self.get("cuDevicePrimaryCtxRetain", 0)
        self.call("cuCtxSetCurrent", primary)
        return primary

    def free_and_total(self):
        total = c_uint64()
        return self.get("cuMemGetInfo_v2", byref(total)), total.value


class Buffer:
    """An allocation full of random bytes, in a stream's order if it is given one."""

    def __init__(self, cuda, size, stream=None):
        self.cuda, self.content = cuda, os.urandom(size)
        if stream is None:
            self.address = cuda.get("cuMemAlloc_v2", size)
        else:
            self.address = cuda.get("cuMemAllocAsync", size, stream)
            cuda.call("cuStreamSynchronize", stream)
        cuda.call("cuMemcpyHtoD_v2", self.address, self.content, size)
        cuda.call("cuCtxSynchronize")

    def check(self):
        found = ctypes.create_string_buffer(len(self.content))
        self.cuda.call("cuMemcpyDtoH_v2", found, self.address, len(self.content))
        assert found.raw == self.content


class Wrap:
    """This process, as `outcore` sees it."""

    def __init__(self, outcore):
        self.outcore = outcore

    def order(self, verb, *rest, status=0):
        done = subprocess.run(
            [self.outcore, verb, str(os.getpid()), *rest], capture_output=True, text=True, check=False
        )
        assert done.returncode == status, done.stderr
        return done.stderr

    def entry(self):
        programs = json.loads(subprocess.check_output([self.outcore, "ps", "--json"]))["programs"]
        return next(entry for entry in programs if entry["pid"] == os.getpid())

    def held(self):
        entry = self.entry()
        return entry["vram_bytes"] + entry["ram_bytes"]


def check_after_a_sleep(wrap, *buffers):
    if wrap:
        wrap.order("sleep")
        assert wrap.entry()["vram_bytes"] == 0
    for buffer in buffers:
        buffer.check()


def a_detach_ends_a_context(cuda, wrap):
    """As in PyCUDA."""
    primary = cuda.start()
    kept = Buffer(cuda, 4 * MIB)
    context = cuda.get("cuCtxCreate_v2", 0, 0)
    own = Buffer(cuda, 8 * MIB)
    cuda.call("cuCtxDetach", cuda.get("cuCtxAttach", 0))
    own.check()
    cuda.call("cuCtxDetach", context)
    cuda.call("cuCtxSetCurrent", primary)
    check_after_a_sleep(wrap, kept)
    assert not wrap or wrap.held() == 4 * MIB


def a_green_context_ends_and_its_memory_stays(cuda, wrap):
    """As in PyTorch."""
    primary = cuda.start()
    whole, part = (ctypes.create_string_buffer(1024) for _ in range(2))
    cuda.call("cuDeviceGetDevResource", 0, whole, SM_RESOURCE)
    cuda.call("cuDevSmResourceSplitByCount", part, byref(c_uint(1)), whole, None, 0, 16)
    green = cuda.get("cuGreenCtxCreate", cuda.get("cuDevResourceGenerateDesc", part, 1), 0, GREEN_DEFAULT_STREAM)
    cuda.call("cuCtxSetCurrent", cuda.get("cuCtxFromGreenCtx", green))
    stream = cuda.get("cuStreamCreate", NON_BLOCKING)
    buffer = Buffer(cuda, 8 * MIB)
    cuda.call("cuMemFreeAsync", Buffer(cuda, 4 * MIB, stream).address, stream)
    cuda.call("cuStreamSynchronize", stream)
    cuda.call("cuStreamDestroy_v2", stream)
    cuda.call("cuCtxSetCurrent", primary)
    cuda.call("cuGreenCtxDestroy", green)
    check_after_a_sleep(wrap, buffer)
    cuda.call("cuMemFree_v2", buffer.address)
    free, total = cuda.free_and_total()
    assert not wrap or free == total


def pool_memory_outlives(cuda, wrap, end_context):
    stream = cuda.get("cuStreamCreate", NON_BLOCKING)
    kept = [Buffer(cuda, 40 * MIB, stream), Buffer(cuda, 4096, stream)]
    Buffer(cuda, 4096)
    cuda.call("cuMemFreeAsync", Buffer(cuda, 4 * MIB, stream).address, stream)
    cuda.call("cuStreamSynchronize", stream)
    end_context()
    cuda.start()
    check_after_a_sleep(wrap, *kept)
    for buffer in kept:
        cuda.call("cuMemFree_v2", buffer.address)
    free, total = cuda.free_and_total()
    assert not wrap or free == total


def pool_memory_outlives_a_destroyed_context(cuda, wrap):
    cuda.start()
    context = cuda.get("cuCtxCreate_v2", 0, 0)
    pool_memory_outlives(cuda, wrap, lambda: cuda.call("cuCtxDestroy_v2", context))


def pool_memory_outlives_a_reset(cuda, wrap):
    cuda.start()
    pool_memory_outlives(cuda, wrap, lambda: cuda.call("cuDevicePrimaryCtxReset_v2", 0))


def freeing_pool_memory_waits_for_nothing(cuda, wrap):
    cuda.start()
    stream, blocked = (cuda.get("cuStreamCreate", NON_BLOCKING) for _ in range(2))
    buffer = Buffer(cuda, 8 * MIB, stream)
    libc, semaphore = ctypes.CDLL(None), (c_uint64 * 4)()
    libc.sem_init(semaphore, 0, 0)
    cuda.call("cuLaunchHostFunc", blocked, libc.sem_wait, semaphore)
    freeing = threading.Thread(target=lambda: (cuda.start(), cuda.call("cuMemFree_v2", buffer.address), freed.set()))
    freed = threading.Event()
    freeing.start()
    was_freed_in_time = freed.wait(10)
    libc.sem_post(semaphore)
    cuda.call("cuCtxSynchronize")
    assert was_freed_in_time


def memory_is_fit_for_legacy_ipc_or_has_a_handle(cuda, wrap):
    """NCCL's registration of a buffer fails otherwise. If the export fails, NCCL copies."""
    cuda.start()
    buffer = Buffer(cuda, 40 * MIB)
    for address in [buffer.address, buffer.address + 39 * MIB]:
        assert cuda.get("cuPointerGetAttribute", POINTER_MEMORY_TYPE, address) == DEVICE_MEMORY
        if not cuda.get("cuPointerGetAttribute", POINTER_LEGACY_IPC, address):
            handle = cuda.get("cuMemRetainAllocationHandle", address)
            properties = (c_uint * 8)()
            cuda.call("cuMemGetAllocationPropertiesFromHandle", properties, handle)
            assert properties[1:4] == [0, ON_A_DEVICE, 0]
            assert cuda.status("cuMemExportToShareableHandle", byref(c_int()), handle, FILE_DESCRIPTOR, 0) != 0
            cuda.call("cuMemRelease", handle)
    check_after_a_sleep(wrap, buffer)


def a_plain_allocation_takes_sync_memops(cuda, wrap):
    """As UCX and Open MPI set it, before they give the memory to a network card."""
    cuda.start()
    other, registered = Buffer(cuda, 4 * MIB), Buffer(cuda, 8 * MIB)
    cuda.call("cuPointerSetAttribute", byref(c_uint(1)), POINTER_SYNC_MEMOPS, registered.address)
    assert cuda.get("cuPointerGetAttribute", POINTER_SYNC_MEMOPS, registered.address + 7 * MIB) == 1
    if wrap:
        assert cuda.get("cuCtxGetFlags") & CONTEXT_SYNC_MEMOPS
        wrap.order("sleep")
        assert wrap.entry()["vram_bytes"] == 8 * MIB
    other.check()
    registered.check()
    cuda.call("cuPointerSetAttribute", byref(c_uint(0)), POINTER_SYNC_MEMOPS, registered.address)
    assert cuda.get("cuPointerGetAttribute", POINTER_SYNC_MEMOPS, registered.address) == 0


def a_child_that_is_forked_before_init_is_wrapped(cuda, wrap):
    """cuda-python looks up every function at its first call."""
    found = c_uint64()
    cuda.call("cuGetProcAddress_v2", b"cuMemAlloc", byref(found), 12000, 0, None)
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    cuda.start()
    allocate = ctypes.CFUNCTYPE(c_int, ctypes.c_void_p, c_uint64)(found.value)
    assert allocate(byref(c_uint64()), 40 * MIB) == 0
    assert not wrap or [wrap.entry()[f"{tier}_bytes"] for tier in ["vram", "ram"]] == [VRAM, 8 * MIB]


def a_pool_reports_what_it_has_given(cuda, wrap):
    """PyTorch's asynchronous allocator has no other statistics."""
    cuda.start()
    stream, pool = cuda.get("cuStreamCreate", NON_BLOCKING), cuda.get("cuDeviceGetDefaultMemPool", 0)

    def read(attribute):
        value = c_uint64()
        cuda.call("cuMemPoolGetAttribute", pool, attribute, byref(value))
        return value.value / MIB

    Buffer(cuda, 2 * MIB)
    Buffer(cuda, 8 * MIB, stream)
    cuda.call("cuMemFreeAsync", Buffer(cuda, 4 * MIB, stream).address, stream)
    cuda.call("cuStreamSynchronize", stream)
    assert [read(POOL_USED), read(POOL_MOST_USED)] == [8, 12]
    assert read(POOL_RESERVED) >= 8 and read(POOL_MOST_RESERVED) >= 12
    cuda.call("cuMemPoolSetAttribute", pool, POOL_MOST_USED, byref(c_uint64(0)))
    Buffer(cuda, 2 * MIB, stream)
    assert [read(POOL_USED), read(POOL_MOST_USED)] == [10, 10]


def free_and_used_fit_in_the_total(cuda, wrap):
    """PyTorch's asynchronous allocator asserts it."""
    cuda.start()
    Buffer(cuda, 24 * MIB)
    for cap in [VRAM, 48 * MIB, 8 * MIB]:
        if wrap:
            wrap.order("cap", f"{cap // MIB}m")
        free, total = cuda.free_and_total()
        assert free + 24 * MIB <= total
        assert not wrap or total == cuda.get("cuDeviceTotalMem_v2", 0) == cap + RAM


def a_copy_in_rows_crosses_chunks_and_tiers(cuda, wrap):
    cuda.start()
    buffer = Buffer(cuda, 40 * MIB)
    pitch, width = 4096, 1024
    rows = len(buffer.content) // pitch
    found = ctypes.create_string_buffer(rows * width)
    # CUDA_MEMCPY2D has, for each side: x, y, a type of memory, a host's pointer, a device's, an array and a pitch.
    source = [0, 0, DEVICE_MEMORY, 0, buffer.address, 0, pitch]
    target = [0, 0, HOST_MEMORY, ctypes.addressof(found), 0, 0, width]
    cuda.call("cuMemcpy2D_v2", (c_uint64 * 16)(*source, *target, width, rows))
    assert found.raw == b"".join(buffer.content[row * pitch : row * pitch + width] for row in range(rows))


def a_library_with_its_own_way_to_the_card_keeps_the_program_awake(cuda, wrap):
    cuda.start()
    buffer = Buffer(cuda, 8 * MIB)
    if wrap:
        wrap.order("sleep")
    functions = {
        "libnvoptix.so": "optixQueryFunctionTable",
        "libnvidia-encode.so": "NvEncodeAPICreateInstance",
        "libnvcuvid.so": "cuvidCreateDecoder",
    }
    for name, function in functions.items():
        try:
            library = ctypes.CDLL(f"{name}.1")
        except OSError:
            continue
        getattr(library, function)
        if wrap:
            assert wrap.entry()["state"] == "awake"
            assert "without wrap's knowledge" in wrap.order("sleep", status=1)
        return buffer.check()
    sys.exit(LACKING)


def pytorchs_async_allocator_works(cuda, wrap):
    """A search for a convolution's algorithm is where PyTorch compares the free and the used memory with the total."""
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
    try:
        import torch
    except ImportError:
        sys.exit(LACKING)
    ones = torch.ones(10, 4, 512, 512, device="cuda")
    assert torch.cuda.memory_allocated() == 40 * MIB
    if wrap:
        wrap.order("cap", "1g")
    torch.backends.cudnn.benchmark = True
    sums = torch.nn.functional.conv2d(ones, torch.ones(4, 4, 3, 3, device="cuda"))
    if wrap:
        wrap.order("sleep")
    assert (sums - 36).abs().max().item() < 0.01


DRIVER_CASES = [
    case.__name__
    for case in [
        a_detach_ends_a_context,
        a_green_context_ends_and_its_memory_stays,
        pool_memory_outlives_a_destroyed_context,
        pool_memory_outlives_a_reset,
        freeing_pool_memory_waits_for_nothing,
        memory_is_fit_for_legacy_ipc_or_has_a_handle,
        a_plain_allocation_takes_sync_memops,
        a_child_that_is_forked_before_init_is_wrapped,
        a_pool_reports_what_it_has_given,
        free_and_used_fit_in_the_total,
        a_copy_in_rows_crosses_chunks_and_tiers,
        a_library_with_its_own_way_to_the_card_keeps_the_program_awake,
    ]
]
# The mock driver cannot run PyTorch.
CARD_CASES = [pytorchs_async_allocator_works.__name__, *DRIVER_CASES]


def commands(python, outcore, case):
    """The command that runs a case without `wrap`, and the one that runs it with."""
    alone = [python, __file__, "--case", case]
    return [alone, [outcore, "wrap", "--vram", f"{VRAM // MIB}m", "--ram", f"{RAM // MIB}m", "--", *alone, outcore]]


def run_all(outcore):
    def run(command):
        try:
            done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False, timeout=50)
        except subprocess.TimeoutExpired:
            return "FAILED", "it did not end\n"
        verdict = {0: "passed", LACKING: "lacking"}.get(done.returncode, "FAILED")
        return verdict, f"{done.stderr[-600:]}status {done.returncode}\n" if verdict == "FAILED" else ""

    with tempfile.TemporaryDirectory() as state, ThreadPoolExecutor(12) as pool:
        environment = os.environ | {"XDG_STATE_HOME": state}
        runs = {case: [pool.submit(run, it) for it in commands(sys.executable, outcore, case)] for case in CARD_CASES}
        verdicts = []
        for case, pair in runs.items():
            (alone, alone_errors), (wrapped, wrapped_errors) = (it.result() for it in pair)
            print(f"alone {alone:8} wrapped {wrapped:8} {case}\n{alone_errors}{wrapped_errors}", end="", flush=True)
            verdicts += [alone, wrapped]
    return "FAILED" in verdicts


if __name__ == "__main__":
    if sys.argv[1] == "--case":
        globals()[sys.argv[2]](Driver(), Wrap(sys.argv[3]) if sys.argv[3:] else None)
    else:
        sys.exit(run_all(os.path.abspath(sys.argv[1])))
