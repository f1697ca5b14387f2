/* Takes Bochs's CPU from reset to a C program's main(), in 64-bit mode with AVX-512 enabled, and then ends Bochs.
 * The section .rom stands in for the BIOS. The rest is loaded into RAM with the program. */

#define CODE_32 0x08
#define DATA 0x10
#define CODE_64 0x18
#define SHUTDOWN_PORT 0x8900

    .section .rom, "ax"
    .code16
rom:
    lgdtl %cs:(descriptor_table_pointer - rom)
    mov %cr0, %eax
    or $1, %eax /* Protected mode. */
    mov %eax, %cr0
    ljmpl $CODE_32, $_start
descriptor_table_pointer:
    .word 4 * 8 - 1
    .long descriptor_table
    .org 0xFFF0 /* The CPU starts here. */
    jmp rom
    .org 0x10000

    .section .boot, "ax"
    .code32
    .globl _start
_start:
    mov $DATA, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss

    /* Bochs 2.7 loads the program into consecutive blocks of its own memory, but gives those blocks their addresses
     * in the order of first use. So we read every page in order before we use anything outside the first. */
    mov $_start, %esi
read_page:
    mov (%esi), %al
    add $4096, %esi
    cmp $_end, %esi
    jb read_page

    mov $(1 << 5 | 1 << 9 | 1 << 18), %eax /* Physical address extension, SSE and XSAVE. */
    mov %eax, %cr4
    mov $page_map, %eax
    mov %eax, %cr3
    mov $0xC0000080, %ecx /* The extended feature register, */
    rdmsr
    or $(1 << 8), %eax /* in which this is long mode. */
    wrmsr
    mov $(1 << 31 | 1 << 1 | 1), %eax /* Paging, the floating-point unit and protected mode. */
    mov %eax, %cr0
    ljmp $CODE_64, $long_mode

    .code64
long_mode:
    xor %ecx, %ecx
    xor %edx, %edx
    mov $0xE7, %eax /* Enable the registers of x87, SSE, AVX and AVX-512. */
    xsetbv
    mov $stack_top, %esp
    call main
    mov $shutdown_word, %esi
    mov $8, %ecx
    mov $SHUTDOWN_PORT, %edx
    rep outsb
    hlt

    .balign 8
descriptor_table: /* Unused, CODE_32, DATA and CODE_64, each covering all of memory. */
    .quad 0, 0x00CF9A000000FFFF, 0x00CF92000000FFFF, 0x00AF9A000000FFFF

    .data
shutdown_word:
    .ascii "Shutdown"

    /* One writable page of 1 GiB maps each address to itself. */
    .balign 4096
page_map:
    .quad page_directory_pointers + 0x03
    .balign 4096
page_directory_pointers:
    .quad 0x83
    .balign 4096

    .bss
    .balign 64
    .skip 1 << 20
stack_top:

    .section .note.GNU-stack, ""
