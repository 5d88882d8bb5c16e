// What the emulated kernels, the threads that run them and the driver ask of each other.
#pragma once

#include <cstddef>

namespace emulator {

struct Index {
    unsigned x, y;
};

struct Kernel {
    const char* name;
    void (*run)(const void* argument);
    size_t argument_bytes;
    unsigned most_threads;
};

// These functions are in threads.cpp.
void run(const Kernel& kernel, Index grid, unsigned threads, size_t shared_bytes,
         const void* argument);
[[gnu::const]] Index thread_index();
[[gnu::const]] Index block_index();
[[gnu::const]] Index block_size();
[[gnu::const]] void* shared_bytes();
void block_barrier();
// Each lane writes its part, and after `meet` reads the others'.
void* warp_scratch();
void meet();
void copy_async(void* to, const void* from, bool present);
void commit_copies();
void wait_for_copies(int pending_groups);
void check_shared(const void* address, size_t bytes);

// These functions are in memory.cpp.
void* allocate(size_t bytes);
void release(void* start);
size_t allocated_bytes();
bool is_allocated(const void* address, size_t bytes);

// Returns the number in the variable EMULATOR_<name>, or `otherwise` if it is unset.
size_t setting(const char* name, size_t otherwise);
[[noreturn]] void fault(const char* what);

}  // namespace emulator
