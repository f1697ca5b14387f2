/* The functions of the C library that a test program may call when it runs in Bochs, with no operating system. */
#include <string.h>
#include <unistd.h>

/* Bochs copies what is sent to this port to its own output. */
enum { CONSOLE_PORT = 0xE9 };

ssize_t write(int descriptor, const void *data, size_t size_bytes) {
    (void)descriptor;
    for (size_t i = 0; i < size_bytes; i++)
        __asm__ volatile("outb %0, %1" : : "a"(((const char *)data)[i]), "N"(CONSOLE_PORT));
    return (ssize_t)size_bytes;
}

/* These go through volatile pointers, or the compiler would turn each loop into a call of the function itself. */

void *memcpy(void *target, const void *source, size_t size_bytes) {
    for (size_t i = 0; i < size_bytes; i++) ((volatile char *)target)[i] = ((const char *)source)[i];
    return target;
}

void *memset(void *target, int value, size_t size_bytes) {
    for (size_t i = 0; i < size_bytes; i++) ((volatile char *)target)[i] = (char)value;
    return target;
}

int memcmp(const void *left, const void *right, size_t size_bytes) {
    const volatile unsigned char *a = left, *b = right;
    for (size_t i = 0; i < size_bytes; i++)
        if (a[i] != b[i]) return a[i] - b[i];
    return 0;
}

size_t strlen(const char *text) {
    size_t length = 0;
    while (((const volatile char *)text)[length]) length++;
    return length;
}

int strcmp(const char *left, const char *right) { return memcmp(left, right, strlen(left) + 1); }
