// Stands in for libcuda, with the calls that Trackyard makes. A stream runs nothing until it is
// waited for, so that a missing wait shows.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "machine.h"

using namespace emulator;

namespace {

enum Status {
    OK,
    INVALID_VALUE,
    OUT_OF_MEMORY,
    NO_DEVICE = 100,
    INVALID_CONTEXT = 201,
    ILLEGAL_ADDRESS = 700,
    WHILE_CAPTURING = 900
};

using Work = std::vector<std::function<void()>>;

struct Stream {
    Work queued;
    Work* captured = nullptr;

    int add(const std::function<void()>& work) {
        return (captured ? *captured : queued).push_back(work), OK;
    }
};

struct Function {
    const Kernel* kernel;
    size_t most_shared_bytes;
    // The label tells kernels of one name apart.
    std::string label;
};

std::mutex mutex;
thread_local bool has_context;
size_t pinned_bytes, graph_bytes;
// The GPU memory that each launch or copy in a graph takes, as it does with older drivers.
const size_t bytes_per_command = setting("GRAPH_BYTES", 0);
const size_t total_bytes = setting("GPU_BYTES", 256 << 20);
const size_t most_shared_bytes = setting("SHARED_BYTES", 227 << 10);

size_t free_bytes() { return total_bytes + pinned_bytes - allocated_bytes() - graph_bytes; }

// Returns whether the file that an environment variable names exists.
bool has_file(const char* variable) { return getenv(variable) && !access(getenv(variable), F_OK); }

// Appends a line for the event to the file that EMULATOR_LOG names.
void record(const std::string& event) {
    static FILE* log = getenv("EMULATOR_LOG") ? fopen(getenv("EMULATOR_LOG"), "a") : nullptr;
    if (log) fprintf(log, "%s\n", event.c_str()), fflush(log);
}

// Pinned memory comes from the same allocator, so a pageable buffer is refused too.
int copy(void* to, const void* from, size_t bytes, Stream* stream) {
    if (!stream->captured) record("copy");
    return stream->add([=] {
        if (!is_allocated(to, bytes) || !is_allocated(from, bytes))
            fault("a copy is out of bounds");
        memcpy(to, from, bytes);
    });
}

}  // namespace

#define IN_CONTEXT                                 \
    const std::lock_guard<std::mutex> lock(mutex); \
    if (!has_context) return INVALID_CONTEXT

extern "C" {

int cuGetErrorString(int, const char** text) { return *text = "an emulated error", OK; }
int cuDriverGetVersion(int* version) { return *version = setting("DRIVER", 13000), OK; }
int cuInit(unsigned) { return setting("GPUS", 1) ? OK : NO_DEVICE; }
int cuDeviceGetCount(int* count) { return *count = setting("GPUS", 1), OK; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, OK; }
int cuDeviceGetName(char* name, int bytes, int) { return snprintf(name, bytes, "Emulator"), OK; }

int cuDeviceGetUuid_v2(char* uuid, int device) { return memset(uuid, device, 16), OK; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
    enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, SHARED_OPT_IN = 97, MEMORY_POOLS = 115 };
    switch (attribute) {
        case MULTIPROCESSORS: return *value = setting("MULTIPROCESSORS", 132), OK;
        case MAJOR: return *value = setting("ARCHITECTURE", 90) / 10, OK;
        case MINOR: return *value = setting("ARCHITECTURE", 90) % 10, OK;
        case SHARED_OPT_IN: return *value = most_shared_bytes, OK;
        case MEMORY_POOLS: return *value = 1, OK;
    }
    return INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &mutex, OK; }
int cuDevicePrimaryCtxRelease_v2(int) { return OK; }
int cuCtxSetCurrent(void* context) { return has_context = context, OK; }

int cuStreamCreate(Stream** stream, unsigned) {
    IN_CONTEXT;
    return *stream = new Stream, OK;
}

int cuStreamDestroy_v2(Stream* stream) {
    IN_CONTEXT;
    for (const auto& work : stream->queued) work();
    return delete stream, OK;
}

// The GPU fails once the file that EMULATOR_FAILURE names exists.
int cuStreamSynchronize(Stream* stream) {
    IN_CONTEXT;
    if (stream->captured) return WHILE_CAPTURING;
    if (has_file("EMULATOR_FAILURE")) return stream->queued.clear(), ILLEGAL_ADDRESS;
    for (const auto& work : stream->queued) work();
    return stream->queued.clear(), OK;
}

int cuStreamQuery(Stream* stream) { return cuStreamSynchronize(stream); }

int cuMemGetInfo_v2(size_t* free, size_t* total) {
    IN_CONTEXT;
    return *free = free_bytes(), *total = total_bytes, OK;
}

int cuMemAllocAsync(void** address, size_t bytes, Stream* stream) {
    IN_CONTEXT;
    if (stream->captured || bytes == 0) return INVALID_VALUE;
    const bool is_full =
        has_file("EMULATOR_FULL") || (setting("GRAPHS_FILL_GPU", 0) && graph_bytes);
    if (bytes > free_bytes() || is_full) return record("refuse"), OUT_OF_MEMORY;
    return record("allocate"), *address = allocate(bytes), OK;
}

int cuMemFreeAsync(void* address, Stream* stream) {
    IN_CONTEXT;
    return stream->captured ? INVALID_VALUE : stream->add([=] { release(address); });
}

int cuMemHostAlloc(void** host, size_t bytes, unsigned) {
    IN_CONTEXT;
    return record("allocate"), pinned_bytes += bytes, *host = allocate(bytes), OK;
}

int cuMemHostGetDevicePointer_v2(void** address, void* host, unsigned) {
    return *address = host, OK;
}

int cuMemFreeHost(void* host) {
    IN_CONTEXT;
    const size_t before = allocated_bytes();
    return release(host), pinned_bytes -= before - allocated_bytes(), OK;
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    IN_CONTEXT;
    return copy(to, from, bytes, stream);
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return cuMemcpyHtoDAsync_v2(to, from, bytes, stream);
}

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return cuMemcpyHtoDAsync_v2(to, from, bytes, stream);
}

int cuModuleLoadData(void** module, const size_t* image) {
    IN_CONTEXT;
    // It stays open, so that no later module gets its name.
    const int file = memfd_create("module", MFD_CLOEXEC);
    if (write(file, image + 1, *image) != ssize_t(*image)) fault("cannot write a module");
    *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    if (!*module) fault(dlerror());
    return OK;
}

int cuModuleGetFunction(Function** function, void* module, const char* name) {
    IN_CONTEXT;
    static int loaded = 0;
    const auto* kernel = static_cast<const Kernel*>(dlsym(module, name));
    *function = new Function{kernel, 48 << 10, name + ("-" + std::to_string(loaded++))};
    return record("load " + (*function)->label), kernel ? OK : INVALID_VALUE;
}

int cuFuncSetAttribute(Function* function, int attribute, int bytes) {
    constexpr int MAX_DYNAMIC_SHARED_BYTES = 8;
    if (attribute != MAX_DYNAMIC_SHARED_BYTES || size_t(bytes) > most_shared_bytes)
        return INVALID_VALUE;
    return function->most_shared_bytes = bytes, OK;
}

int cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, Stream* stream,
                   const char** parameters, void**) {
    IN_CONTEXT;
    const Kernel& kernel = *function->kernel;
    const bool grid_fits = x > 0 && y > 0 && y <= 65535 && z * threads_y * threads_z == 1;
    const bool block_fits = threads > 0 && threads % 32 == 0 && threads <= kernel.most_threads;
    if (!grid_fits || !block_fits || shared_bytes > function->most_shared_bytes)
        return INVALID_VALUE;
    if (!stream->captured) record("launch " + function->label);
    if (setting((std::string("SKIP_") + kernel.name).c_str(), 0)) return OK;
    const std::vector<char> argument(*parameters, *parameters + kernel.argument_bytes);
    return stream->add(
        [=, &kernel] { run(kernel, {x, y}, threads, shared_bytes, argument.data()); });
}

int cuStreamBeginCapture_v2(Stream* stream, int) {
    IN_CONTEXT;
    return stream->captured = new Work, OK;
}

int cuStreamEndCapture(Stream* stream, Work** graph) {
    IN_CONTEXT;
    return *graph = stream->captured, stream->captured = nullptr, OK;
}

int cuGraphInstantiateWithFlags(Work** ready, Work* graph, unsigned long long) {
    IN_CONTEXT;
    if (graph->size() * bytes_per_command > free_bytes()) return OUT_OF_MEMORY;
    graph_bytes += graph->size() * bytes_per_command;
    return record("instantiate"), *ready = new Work(*graph), OK;
}

int cuGraphLaunch(Work* graph, Stream* stream) {
    IN_CONTEXT;
    for (const auto& work : *graph) stream->add(work);
    return record("graph"), OK;
}

int cuGraphDestroy(Work* graph) { return delete graph, OK; }

int cuGraphExecDestroy(Work* graph) {
    const std::lock_guard<std::mutex> lock(mutex);
    return graph_bytes -= graph->size() * bytes_per_command, delete graph, OK;
}
}
