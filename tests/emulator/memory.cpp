// Device memory. No address is used twice, allocations lie far apart, and they start as NaN.

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <string>

#include "machine.h"

namespace emulator {
namespace {

constexpr size_t SPACE = size_t(1) << 37, GRANULE = 1 << 16;

template <class T>
T* reserve(size_t count) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* memory = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED) fault("cannot reserve address space");
    return static_cast<T*>(memory);
}

char* const base = reserve<char>(SPACE);
// The offset at which each granule's allocation ends.
size_t* const ends = reserve<size_t>(SPACE / GRANULE);
size_t next = GRANULE, in_use = 0;

void set_ends(size_t start, size_t bytes, size_t end) {
    for (size_t at = start; at < start + bytes; at += GRANULE) ends[at / GRANULE] = end;
}

}  // namespace

size_t setting(const char* name, size_t otherwise) {
    std::string variable = std::string("EMULATOR_") + name;
    for (char& letter : variable) letter = toupper(letter);
    const char* value = getenv(variable.c_str());
    return value ? strtoull(value, nullptr, 10) : otherwise;
}

void* allocate(size_t bytes) {
    const size_t start = next;
    next += (bytes / GRANULE + 2) * GRANULE;
    if (next > SPACE) fault("out of address space");
    set_ends(start, bytes, start + bytes);
    in_use += bytes;
    return memset(base + start, 0xff, bytes);
}

void release(void* address) {
    if (!is_allocated(address, 1)) fault("freed what is not allocated");
    const size_t start = static_cast<char*>(address) - base, bytes = ends[start / GRANULE] - start;
    set_ends(start, bytes, 0);
    in_use -= bytes;
    madvise(address, bytes, MADV_DONTNEED);
}

size_t allocated_bytes() { return in_use; }

bool is_allocated(const void* address, size_t bytes) {
    const size_t offset = reinterpret_cast<size_t>(address) - reinterpret_cast<size_t>(base);
    return offset < SPACE && offset + bytes <= ends[offset / GRANULE];
}

}  // namespace emulator
