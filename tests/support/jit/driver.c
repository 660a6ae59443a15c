/* Runs one walk of the scheduler on a memory image; emulation.py makes the image.
   Usage: driver IMAGE [OFFSET LIBRARY SYMBOL]...   Each symbol's address is written to its offset first. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct header {
    int64_t (*walk)(void *values, void *arrays, int64_t first, void *times);
    void *(*work)(void *seat);
    void *values, *arrays, *seat;
    int64_t *step, outcome;
};

int main(int count, char **arguments) {
    int file = open(arguments[1], O_RDWR);
    char *image = mmap((void *)BASE, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    if (image == MAP_FAILED) return perror("mmap"), 1;
    for (int i = 2; i < count; i += 3) {
        void *library = dlopen(arguments[i + 1], RTLD_NOW);
        if (!library) return fputs(dlerror(), stderr), 1;
        *(void **)(image + atol(arguments[i])) = dlsym(library, arguments[i + 2]);
    }
    struct header *h = (struct header *)image;
    pthread_t worker;
    pthread_create(&worker, NULL, h->work, h->seat);
    h->outcome = h->walk(h->values, h->arrays, 0, NULL);
    while (h->outcome == PAUSED) h->outcome = h->walk(h->values, h->arrays, *h->step + 1, NULL);
    return 0;
}
