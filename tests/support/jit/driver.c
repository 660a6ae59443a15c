/* Runs a size program and one walk in a file of guest memory, which emulation.py makes.
   Usage: driver FILE [OFFSET NAME]...   Each C function's address is written to its offset first. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct header {
    int64_t outcome;
    int64_t (*walk)(void *values, void *arrays, int64_t first, void *times);
    void *(*work)(void *seat);
    int64_t (*evaluate)(void *values, void *instructions, int64_t words);
    void *values, *arrays, *seat, *instructions;
    int64_t words, code_bytes, *resume;
};

int main(int count, char **arguments) {
    int file = open(arguments[1], O_RDWR);
    char *memory = mmap((void *)BASE, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    if (memory == MAP_FAILED) return perror("mmap"), 1;
    void *library = dlopen("libm.so.6", RTLD_NOW); /* It depends on libc, so it finds those functions too. */
    for (int i = 2; i < count; i += 2) {
        void *function = dlsym(library, arguments[i + 1]);
        if (!function) return fputs(dlerror(), stderr), 1;
        *(void **)(memory + atol(arguments[i])) = function;
    }
    struct header *h = (struct header *)memory;
    if (mprotect(memory + PAGE, h->code_bytes, PROT_READ | PROT_EXEC)) return perror("mprotect"), 1;
    __builtin___clear_cache(memory + PAGE, memory + PAGE + h->code_bytes);
    if (h->evaluate(h->values, h->instructions, h->words)) return fputs("the sizes overflow", stderr), 1;
    pthread_t worker;
    pthread_create(&worker, NULL, h->work, h->seat);
    h->outcome = h->walk(h->values, h->arrays, FIRST_ENTRY, NULL);
    while (h->outcome == PAUSED) h->outcome = h->walk(h->values, h->arrays, *h->resume, NULL);
    return 0;
}
