"""The calls of `hip.hip` that cubec and its tests make, with the shapes that hip-python 6.3 and 7 give them."""

import ctypes
import enum
import functools

from . import machine, native

HIP_LAUNCH_PARAM_BUFFER_POINTER = 1
HIP_LAUNCH_PARAM_BUFFER_SIZE = 2
HIP_LAUNCH_PARAM_END = 3
hipEventDisableTiming = 2
hipStreamNonBlocking = 1


class hipError_t(enum.IntEnum):
    hipSuccess = 0
    hipErrorInvalidValue = 1
    hipErrorOutOfMemory = 2
    hipErrorInvalidConfiguration = 9
    hipErrorNoDevice = 100
    hipErrorInvalidDevice = 101
    hipErrorNoBinaryForGpu = 209
    hipErrorNotFound = 500
    hipErrorNotReady = 600
    hipErrorLaunchFailure = 719
    hipErrorStreamCaptureUnsupported = 900


class hipStreamCaptureMode(enum.IntEnum):
    hipStreamCaptureModeGlobal = 0
    hipStreamCaptureModeRelaxed = 2


class hipStreamCaptureStatus(enum.IntEnum):
    hipStreamCaptureStatusNone = 0
    hipStreamCaptureStatusActive = 1


class hipPointer_attribute(enum.IntEnum):
    HIP_POINTER_ATTRIBUTE_MEMORY_TYPE = 2
    HIP_POINTER_ATTRIBUTE_IS_MANAGED = 8
    HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
    HIP_POINTER_ATTRIBUTE_MAPPED = 13


class hipMemoryType(enum.IntEnum):
    hipMemoryTypeDevice = 2


class hipDeviceProp_t:
    name = gcnArchName = b""
    warpSize = totalGlobalMem = multiProcessorCount = sharedMemPerBlock = maxThreadsPerBlock = 0
    maxGridSize = [0, 0, 0]  # noqa: RUF012


class _Refusal(Exception):
    pass


def _require(condition, error="InvalidValue"):
    if not condition:
        raise _Refusal(hipError_t[f"hipError{error}"])


def _call(function):
    """Gives a tuple of the status and any result. As from ROCm 7 on, an error is kept until it is asked for."""

    @functools.wraps(function)
    def wrapped(*arguments):
        try:
            with machine.lock:
                result = function(*arguments)
        except _Refusal as refusal:
            machine.thread.last_error = refusal.args[0]
            return refusal.args
        return (hipError_t.hipSuccess,) if result is None else (hipError_t.hipSuccess, result)

    return wrapped


def _refuse_in_capture():
    is_relaxed = machine.thread.capture_mode == hipStreamCaptureMode.hipStreamCaptureModeRelaxed
    _require(is_relaxed or not machine.is_capturing(), "StreamCaptureUnsupported")


def _report_failure(device):
    has_failed, device.has_failed = device.has_failed, False
    _require(not has_failed, "LaunchFailure")


def _stream_for(handle, address, size):
    stream = machine.stream_of(handle)
    _require(stream.device.holds(address, size))
    return stream


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))
def _exchange_capture_mode(mode):
    mode[0], machine.thread.capture_mode = machine.thread.capture_mode, mode[0]
    return 0


def hipGetLastError():
    error, machine.thread.last_error = machine.thread.last_error, 0
    return (hipError_t(error),)


@_call
def hipRuntimeGetVersion():
    return 60342134


@_call
def hipGetProcAddress(symbol, pfn, hipVersion, flags):
    _require(symbol == b"hipThreadExchangeStreamCaptureMode" and hipVersion == 603 and not flags)
    ctypes.c_void_p.from_address(pfn).value = ctypes.cast(_exchange_capture_mode, ctypes.c_void_p).value
    return 0


@_call
def hipGetDeviceCount():
    _require(machine.devices, "NoDevice")
    return len(machine.devices)


@_call
def hipGetDeviceProperties(prop, deviceId):
    device = machine.devices[deviceId]
    prop.name, prop.gcnArchName = b"host stand-in for " + device.arch, device.arch
    prop.warpSize, prop.totalGlobalMem, prop.multiProcessorCount = device.wavefront, device.capacity, 2
    prop.sharedMemPerBlock, prop.maxThreadsPerBlock, prop.maxGridSize = 65536, 1024, [2**31 - 1, 65536, 65536]


@_call
def hipGetDevice():
    return machine.thread.device


@_call
def hipSetDevice(deviceId):
    _require(0 <= deviceId < len(machine.devices), "InvalidDevice")
    machine.thread.device = deviceId


@_call
def hipDeviceSynchronize():
    _require(not machine.is_capturing(), "StreamCaptureUnsupported")
    machine.current().finish()
    _report_failure(machine.current())


@_call
def hipMalloc(size):
    _refuse_in_capture()
    address = machine.current().allocate(size)
    _require(address, "OutOfMemory")
    return address


@_call
def hipFree(ptr):
    _refuse_in_capture()
    device = machine.current()
    _require(ptr in device.allocations)
    device.freed.append(device.allocations.pop(ptr))


def _allocation_at(address, error):
    """Its device's number, its start and its size."""
    for index, device in enumerate(machine.devices):
        for start, memory in device.allocations.copy().items():
            if 0 <= address - start < len(memory):
                return index, start, len(memory)
    return _require(False, error)


@_call
def hipPointerGetAttribute(data, attribute, ptr):
    index, _, _ = _allocation_at(ptr, "InvalidValue")
    values = {"MEMORY_TYPE": hipMemoryType.hipMemoryTypeDevice, "IS_MANAGED": 0, "DEVICE_ORDINAL": index, "MAPPED": 1}
    ctypes.c_uint32.from_address(data).value = values[attribute.name.removeprefix("HIP_POINTER_ATTRIBUTE_")]


def hipMemGetAddressRange(dptr):
    status, *found = _call(_allocation_at)(dptr, "NotFound")
    return status, *(found[0][1:] if found else (0, 0))


@_call
def hipMemsetAsync(dst, value, sizeBytes, stream):
    _stream_for(stream, dst, sizeBytes).submit(lambda: ctypes.memset(dst, value, sizeBytes))


@_call
def hipMemcpyHtoDAsync(dst, src, sizeBytes, stream):
    _stream_for(stream, dst, sizeBytes).submit(lambda: ctypes.memmove(dst, src, sizeBytes))


@_call
def hipMemcpyDtoHAsync(dst, src, sizeBytes, stream):
    _stream_for(stream, src, sizeBytes).submit(lambda: ctypes.memmove(dst, src, sizeBytes))


@_call
def hipStreamCreateWithFlags(flags):
    _require(flags == hipStreamNonBlocking)
    stream = machine.Stream(machine.current())
    machine.streams[id(stream)] = stream
    return id(stream)


@_call
def hipStreamSynchronize(stream):
    stream = machine.stream_of(stream)
    _require(stream.graph is None, "StreamCaptureUnsupported")
    stream.run_until(stream.given)
    _report_failure(stream.device)


@_call
def hipStreamBeginCapture(stream, mode):
    _require(stream)
    machine.stream_of(stream).graph, machine.stream_of(stream).capture = [], next(machine.captures)


@_call
def hipStreamIsCapturing(stream):
    return hipStreamCaptureStatus(machine.stream_of(stream).graph is not None)


def hipStreamGetCaptureInfo(stream):
    return *hipStreamIsCapturing(stream), machine.stream_of(stream).capture


@_call
def hipStreamEndCapture(stream):
    stream = machine.stream_of(stream)
    graph, stream.graph = stream.graph, None
    return graph


@_call
def hipGraphInstantiateWithFlags(graph, flags):
    machine.executables.append(executable := list(graph))
    return executable


@_call
def hipGraphDestroy(graph):
    graph.clear()


@_call
def hipGraphExecDestroy(graphExec):
    machine.executables[:] = [each for each in machine.executables if each is not graphExec]
    graphExec.clear()


@_call
def hipGraphLaunch(graphExec, stream):
    for work in graphExec:
        machine.stream_of(stream).submit(work)


class _Event:
    def __init__(self):
        self.stream, self.count = machine.current().null_stream, 0


@_call
def hipEventCreateWithFlags(flags):
    return _Event()


@_call
def hipEventRecord(event, stream):
    stream = machine.stream_of(stream)
    _require(stream.device is event.stream.device)
    event.stream, event.count = stream, stream.given


@_call
def hipStreamWaitEvent(stream, event, flags):
    _require(not flags)
    machine.stream_of(stream).submit(functools.partial(event.stream.run_until, event.count))


@_call
def hipEventQuery(event):
    _require(event.stream.finished >= event.count, "NotReady")


@_call
def hipModuleLoadData(image):
    _refuse_in_capture()
    arch, _, library = image.partition(b"\0")
    _require(arch == machine.current().arch, "NoBinaryForGpu")
    native.scheduler()
    return machine.current(), native.load(library)


@_call
def hipModuleGetFunction(module, kname):
    device, library = module
    kernel = getattr(library, f"shim_{kname.decode()}", None)
    _require(kernel, "NotFound")
    return device, kernel


def _parameters(extra):
    if not extra:
        return b""
    first, start, second, size, end = (ctypes.c_void_p * 5).from_address(extra)
    _require(
        (first, second, end) == (HIP_LAUNCH_PARAM_BUFFER_POINTER, HIP_LAUNCH_PARAM_BUFFER_SIZE, HIP_LAUNCH_PARAM_END)
    )
    return ctypes.string_at(start, ctypes.c_size_t.from_address(size).value)


@_call
def hipModuleLaunchKernel(
    f, gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes, stream, kernelParams, extra
):
    (device, kernel), stream, block = f, machine.stream_of(stream), _parameters(extra)
    grid, scheduler = (gridDimX, gridDimY, gridDimZ), native.scheduler()
    _require(stream.device is device, "InvalidDevice")
    _require(0 < blockDimX <= 1024 and gridDimX * blockDimX < 2**32, "InvalidConfiguration")
    _require(min(grid) > 0 and max(gridDimY, gridDimZ) <= 65536)
    _require(len(block) == scheduler.shim_parameter_bytes(kernel))
    # HIP has these, but cubec does not use them.
    _require((blockDimY, blockDimZ, sharedMemBytes, kernelParams) == (1, 1, 0, None))

    def run():
        device.has_failed |= not scheduler.shim_launch(kernel, block, *grid, blockDimX)

    stream.submit(run)
