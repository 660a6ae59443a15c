// Runs a grid on one CPU thread. The threads of a block are coroutines, which take turns at each barrier.
#include <ucontext.h>

enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 16 };
struct Index { unsigned x; };
extern "C" { Index blockIdx, threadIdx; }

static ucontext_t scheduler, threads[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static void (*kernel)(void**);
static void** arguments;
static unsigned finished;

extern "C" void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

static void run_thread() {
    kernel(arguments);
    finished++;
}

static bool run_block(unsigned size) {
    for (unsigned i = 0; i < size; i++) {
        getcontext(&threads[i]);
        threads[i].uc_stack = {.ss_sp = stacks[i], .ss_size = STACK_BYTES};
        threads[i].uc_link = &scheduler;
        makecontext(&threads[i], run_thread, 0);
    }
    // Neighbouring blocks go in opposite orders, so that a missing barrier shows whichever way it matters.
    for (finished = 0; finished == 0;)
        for (unsigned i = 0; i < size; i++) {
            threadIdx.x = blockIdx.x % 2 ? size - 1 - i : i;
            swapcontext(&scheduler, &threads[threadIdx.x]);
        }
    return finished == size;
}

// Returns whether all the threads of each block came to the same number of barriers.
extern "C" int run_grid(void (*entry)(void**), void** all, unsigned blocks, unsigned size, int has_barriers) {
    kernel = entry, arguments = all;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        if (!has_barriers)
            for (threadIdx.x = 0; threadIdx.x < size; threadIdx.x++) entry(all);
        else if (!run_block(size))
            return 0;
    }
    return 1;
}
