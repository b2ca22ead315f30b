// Allocates memory, forks, and prints jemalloc's arena count.
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
extern int mallctl(const char *, void *, size_t *, void *, size_t) __attribute__((weak));
int main(void) {
    unsigned arena_count = 0;
    size_t size = sizeof arena_count;
    free(malloc(1 << 20));
    if (fork() == 0) return 0;
    wait(0);
    return mallctl("opt.narenas", &arena_count, &size, 0, 0) || printf("%u", arena_count) < 0;
}
