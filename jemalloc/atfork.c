// glibc's pthread_atfork is linked statically and calls __register_atfork, which musl does not have.
// This replacement works with both C libraries.
#define _GNU_SOURCE
#include <dlfcn.h>

typedef void (*handler)(void);
extern int __register_atfork(handler, handler, handler, void *) __attribute__((weak));

__attribute__((visibility("hidden"))) int pthread_atfork(handler prepare, handler parent, handler child) {
    if (__register_atfork) {
        return __register_atfork(prepare, parent, child, 0);
    }
    int (*libc_atfork)(handler, handler, handler) = dlsym(RTLD_NEXT, "pthread_atfork");
    return libc_atfork(prepare, parent, child);
}
