/* Runs kernels for emulator.py. Every number in a request or a reply is an int64.
 *
 * Request: the counts of path bytes, blocks, words and threads; the path of a library; each block's
 * length, side and bytes; and each word's block (or -1) and value. Reply: the status and the blocks.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef void Worker(int64_t first, int64_t stop, void *shared);
typedef int32_t Kernel(int64_t *words, int64_t threads);
typedef struct { Worker *worker; int64_t part; void *shared; pthread_t thread; } Task;
typedef struct { char *mapping, *data; size_t mapped, length; } Block;

static void *run_task(void *argument) {
    Task *task = argument;
    task->worker(task->part, task->part + 1, task->shared);
    return NULL;
}

/* Stands in for torch's function, with one thread for each part. */
int32_t torch_parallel_for(int64_t first, int64_t stop, int64_t grain, Worker *worker, void *shared) {
    Task tasks[stop];
    for (int64_t part = first; part < stop; part++) {
        tasks[part] = (Task){worker, part, shared};
        if (pthread_create(&tasks[part].thread, NULL, run_task, &tasks[part])) abort();
    }
    for (int64_t part = first; part < stop; part++) pthread_join(tasks[part].thread, NULL);
    return 0;
}

static void receive(void *place, size_t length) {
    if (fread(place, 1, length, stdin) != length) exit(0);
}

static int64_t receive_number(void) {
    int64_t number;
    receive(&number, sizeof number);
    return number;
}

/* One end of the block touches a page that cannot be read or written. */
static Block receive_block(void) {
    size_t length = receive_number(), page = getpagesize();
    size_t usable = (length + page - 1) / page * page, mapped = usable + 2 * page;
    char *mapping = mmap(NULL, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping + page, usable, PROT_READ | PROT_WRITE)) abort();
    char *data = mapping + page + (receive_number() ? usable - length : 0);
    receive(data, length);
    return (Block){mapping, data, mapped, length};
}

int main(void) {
    for (;;) {
        int64_t path_length = receive_number(), block_count = receive_number();
        int64_t word_count = receive_number(), threads = receive_number();
        char path[path_length + 1];
        Block blocks[block_count + 1];
        int64_t words[word_count + 1];
        receive(path, path_length);
        path[path_length] = 0;
        for (int64_t n = 0; n < block_count; n++) blocks[n] = receive_block();
        for (int64_t n = 0; n < word_count; n++) {
            int64_t block = receive_number();
            words[n] = receive_number() + (block < 0 ? 0 : (int64_t)blocks[block].data);
        }
        void *library = dlopen(path, RTLD_NOW);
        if (!library) {
            fprintf(stderr, "%s\n", dlerror());
            return 1;
        }
        int64_t status = ((Kernel *)dlsym(library, "kernel"))(words, threads);
        fwrite(&status, sizeof status, 1, stdout);
        for (int64_t n = 0; n < block_count; n++) {
            fwrite(blocks[n].data, 1, blocks[n].length, stdout);
            munmap(blocks[n].mapping, blocks[n].mapped);
        }
        fflush(stdout);
    }
}
