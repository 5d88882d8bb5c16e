// Runs a kernel's threads as fibers, one block at a time, and checks each of their accesses.
//
// A warp runs alone until its next block barrier, and blocks, warps and lanes take turns in
// changing orders. So a missing barrier gives wrong results instead of passing by luck.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

#include "machine.h"

namespace emulator {
namespace {

constexpr unsigned WARP = 32;

struct Copy {
    void* to;
    const void* from;
    int group;
};

enum State { DONE, IN_WARP, AT_BARRIER };

struct Fiber {
    jmp_buf place;
    bool started;
    State state;
    unsigned meetings;
    int groups;
    std::deque<Copy> copies;
    char stack[60 << 10];
};

Fiber fibers[1024];
Fiber* current;
jmp_buf scheduler;
std::minstd_rand chance;

const Kernel* kernel;
const void* argument;
Index block;
unsigned threads;
size_t shared_size;
alignas(16) char shared[256 << 10];
// There are two buffers, since a lane may reach its next meeting before the others have read the
// last.
alignas(16) char scratch[2][2048];
// This setting shortens every allocation, so that a test can see the bounds checks fail.
const size_t missing_bytes = setting("MISSING_BYTES", 0);

[[gnu::noinline]] void pause(State state) {
    current->state = state;
    if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        kernel->run(argument);
        if (!current->copies.empty()) fault("a thread ended with copies in flight");
        pause(DONE);
    }
}

[[gnu::noinline]] void resume(Fiber& fiber) {
    current = &fiber;
    if (_setjmp(scheduler)) return;
    if (fiber.started) _longjmp(fiber.place, 1);
    fiber.started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

std::vector<unsigned> shuffled(unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), chance);
    return order;
}

State run_warp(Fiber* lanes) {
    do {
        const unsigned flip = chance() % WARP;
        for (unsigned lane = 0; lane < WARP; lane++) resume(lanes[lane ^ flip]);
        const auto differs = [&](const Fiber& lane) { return lane.state != lanes->state; };
        if (std::any_of(lanes, lanes + WARP, differs))
            fault("a warp's lanes wait at different places");
    } while (lanes->state == IN_WARP);
    return lanes->state;
}

void run_block() {
    memset(shared, 0xff, shared_size);
    for (unsigned waiting = 1; waiting > 0;) {
        waiting = 0;
        for (unsigned warp : shuffled(threads / WARP))
            waiting += run_warp(fibers + warp * WARP) != DONE;
        if (waiting % (threads / WARP) != 0) fault("some warps ended, and others wait for them");
    }
}

bool within(const void* address, size_t bytes, const void* start, size_t size) {
    const size_t offset = reinterpret_cast<size_t>(address) - reinterpret_cast<size_t>(start);
    return offset < size && offset + bytes <= size;
}

void check(const void* address, size_t bytes, bool writes) {
    if (!within(address, bytes, current->stack, sizeof current->stack) &&
        !within(address, bytes, shared, shared_size) &&
        !is_allocated(address, bytes + missing_bytes) &&
        (writes || !within(address, bytes, argument, kernel->argument_bytes))) {
        fault(writes ? "a write is out of bounds" : "a read is out of bounds");
    }
}

}  // namespace

void fault(const char* what) {
    fprintf(stderr, "emulator: %s", what);
    if (kernel)
        fprintf(stderr, " in %s, block %u %u, thread %u", kernel->name, block.x, block.y,
                thread_index().x);
    fprintf(stderr, "\n");
    _Exit(70);
}

void run(const Kernel& launched, Index grid, unsigned block_threads, size_t shared_bytes,
         const void* given) {
    kernel = &launched, threads = block_threads, shared_size = shared_bytes, argument = given;
    for (unsigned index : shuffled(grid.x * grid.y)) {
        block = {index % grid.x, index / grid.x};
        run_block();
    }
    kernel = nullptr;
}

Index thread_index() { return {unsigned(current - fibers), 0}; }
Index block_index() { return block; }
Index block_size() { return {threads, 1}; }
void* shared_bytes() { return shared; }
void block_barrier() { pause(AT_BARRIER); }
void* warp_scratch() { return scratch[current->meetings % 2]; }

void meet() {
    current->meetings++;
    pause(IN_WARP);
}

void check_shared(const void* address, size_t bytes) {
    if (!within(address, bytes, shared, shared_size) || reinterpret_cast<size_t>(address) % bytes) {
        fault("an address in shared memory is out of bounds or misaligned");
    }
}

// The target is spoiled at once and filled as late as is allowed.
void copy_async(void* to, const void* from, bool present) {
    check_shared(to, 16);
    if (!is_allocated(from, 16) || reinterpret_cast<size_t>(from) % 16) {
        fault("the source of a copy is out of bounds or misaligned");
    }
    memset(to, 0xff, 16);
    current->copies.push_back({to, present ? from : nullptr, current->groups});
}

void commit_copies() { current->groups++; }

void wait_for_copies(int pending_groups) {
    auto& copies = current->copies;
    for (; !copies.empty() && current->groups - copies[0].group > pending_groups;
         copies.pop_front()) {
        copies[0].from ? memcpy(copies[0].to, copies[0].from, 16) : memset(copies[0].to, 0, 16);
    }
}

}  // namespace emulator

// Kernels are compiled with -fsanitize=thread, only so that every access calls one of these.
#define HOOKS(bytes)                                                                    \
    extern "C" void __tsan_read##bytes(void* at) { emulator::check(at, bytes, false); } \
    extern "C" void __tsan_write##bytes(void* at) { emulator::check(at, bytes, true); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
extern "C" void __tsan_read_range(void* at, size_t bytes) { emulator::check(at, bytes, false); }
extern "C" void __tsan_write_range(void* at, size_t bytes) { emulator::check(at, bytes, true); }
extern "C" void __tsan_init() {}
