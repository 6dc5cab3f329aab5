/* AMX for a processor without it. Each tile instruction raises SIGILL there, and this handler decodes it, does what
 * Intel's manual says it does, and steps over it. What would fault on the real thing ends the process. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { TILES = 8, MOST_ROWS = 16, MOST_BYTES = 64 };
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };

typedef struct {
    int rows, bytes;
    union {
        uint8_t bytes[MOST_BYTES];
        uint16_t halves[MOST_BYTES / 2];
        uint32_t words[MOST_BYTES / 4];
        float floats[MOST_BYTES / 4];
    } row[MOST_ROWS];
} tile;

static __thread tile tiles[TILES];
static __thread int configured;
long amx_multiplies, amx_threads_configured;

static void demand(int holds, const char *otherwise) {
    if (holds) return;
    fprintf(stderr, "AMX fault: %s\n", otherwise);
    _Exit(70);
}

static void release(void) {
    __atomic_fetch_sub(&amx_threads_configured, configured, __ATOMIC_RELAXED);
    memset(tiles, configured = 0, sizeof tiles);
}

static void configure(const uint8_t *address) {
    uint8_t record[64];
    memcpy(record, address, sizeof record);
    release();
    if (record[0] == 0) return;
    demand(record[0] == 1, "there is no such palette");
    demand(record[1] == 0, "a start row is only for resuming an instruction");
    for (int at = 2; at < 64; at++)
        demand(!record[at] || (at >= 16 && at < 32) || (at >= 48 && at < 56), "a reserved byte is set");
    for (int n = 0; n < TILES; n++) {
        tiles[n].bytes = record[16 + 2 * n] | record[17 + 2 * n] << 8, tiles[n].rows = record[48 + n];
        demand(tiles[n].bytes <= MOST_BYTES && tiles[n].rows <= MOST_ROWS, "a tile is too large");
        demand(!tiles[n].bytes == !tiles[n].rows, "a tile has rows or bytes but not both");
    }
    __atomic_fetch_add(&amx_threads_configured, configured = 1, __ATOMIC_RELAXED);
}

static tile *usable(int number) {
    demand(number < TILES && tiles[number].rows, "a tile is not configured");
    demand(tiles[number].bytes % 4 == 0, "a tile's row is not whole words");
    return &tiles[number];
}

static float widened(uint32_t bfloat16) {
    return (union { uint32_t bits; float value; }){bfloat16 << 16}.value;
}

/* Even and odd elements have sums of their own. Denormals count as zero, whatever the thread's mode is. */
__attribute__((target("fma"))) static void multiply_floats(tile *sums, const tile *x, const tile *w) {
    __builtin_ia32_ldmxcsr(0x9fc0);
    for (int m = 0; m < sums->rows; m++) {
        float parts[2][MOST_BYTES / 4] = {{0}};
        for (int k = 0; k < 2 * w->rows; k++)
            for (int n = 0; n < MOST_BYTES / 4; n++) {
                const float weight = widened(w->row[k / 2].words[n] >> k % 2 * 16);
                parts[k % 2][n] = __builtin_fmaf(widened(x->row[m].halves[k]), weight, parts[k % 2][n]);
            }
        for (int n = 0; n < sums->bytes / 4; n++) sums->row[m].floats[n] += parts[0][n] + parts[1][n];
    }
}

static void multiply_bytes(tile *sums, const tile *x, const tile *w, int x_is_signed, int w_is_signed) {
    const int x_sign = 128 * x_is_signed, w_sign = 128 * w_is_signed;
    for (int m = 0; m < sums->rows; m++) {
        uint32_t row[MOST_BYTES / 4] = {0};
        for (int k = 0; k < x->bytes; k++) {
            const int own = (x->row[m].bytes[k] ^ x_sign) - x_sign;
            for (int n = 0; n < MOST_BYTES / 4; n++)
                row[n] += own * (((w->row[k / 4].words[n] >> k % 4 * 8 & 255) ^ w_sign) - w_sign);
        }
        for (int n = 0; n < sums->bytes / 4; n++) sums->row[m].words[n] += row[n];
    }
}

static void multiply(int opcode, int prefix, tile *sums, const tile *x, const tile *w) {
    demand(sums != x && sums != w && x != w, "a tile is named twice");
    demand(sums->rows == x->rows && sums->bytes == w->bytes && x->bytes == 4 * w->rows, "the shapes do not match");
    __atomic_fetch_add(&amx_multiplies, 1, __ATOMIC_RELAXED);
    if (opcode == 0x5c) multiply_floats(sums, x, w);
    else multiply_bytes(sums, x, w, prefix == PREFIX_F2 || prefix == PREFIX_F3, prefix == PREFIX_F2 || prefix == PREFIX_66);
}

typedef struct {
    intptr_t base, index; /* the base includes the displacement */
    int has_sib, length;
} operand;

/* `code` is the instruction: C4, two more bytes of VEX, the opcode and ModRM. */
static operand in_memory(const uint8_t *code, const greg_t *saved) {
    static const int places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                 REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    const int mode = code[4] >> 6, has_sib = (code[4] & 7) == 4, base = code[4 + has_sib] & 7;
    const int index = has_sib ? (code[5] >> 3 & 7) | (~code[1] >> 3 & 8) : 4, is_baseless = mode == 0 && base == 5;
    operand found = {0, index == 4 ? 0 : saved[places[index]] * (1 << (code[5] >> 6)), has_sib, 5 + has_sib};
    int32_t displacement = 0;
    if (mode == 1) displacement = (int8_t)code[found.length++];
    if (mode == 2 || is_baseless) memcpy(&displacement, code + found.length, 4), found.length += 4;
    if (!is_baseless) found.base = saved[places[base | (~code[1] >> 2 & 8)]];
    else if (!has_sib) found.base = (intptr_t)code + found.length;
    found.base += displacement;
    return found;
}

static void move(tile *own, operand at, int is_store) {
    demand(at.has_sib, "a tile's address has no stride");
    for (int row = 0; row < own->rows; row++) {
        void *memory = (void *)(at.base + row * at.index);
        memcpy(is_store ? memory : &own->row[row], is_store ? &own->row[row] : memory, own->bytes);
    }
}

static void step(int number, siginfo_t *cause, void *context) {
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)saved[REG_RIP];
    (void)number, (void)cause;
    demand(code[0] == 0xc4 && (code[1] & 31) == 2 && !(code[2] & 0x84), "this is no tile instruction");
    const int prefix = code[2] & 3, opcode = code[3], has_memory = code[4] >> 6 != 3;
    const int first = (code[4] >> 3 & 7) | (~code[1] >> 4 & 8), second = (code[4] & 7) | (~code[1] >> 2 & 8);
    const int third = ~code[2] >> 3 & 15;
    const operand at = has_memory ? in_memory(code, saved) : (operand){0, 0, 0, 5};

    if (!has_memory && (opcode == 0x5e || (opcode == 0x5c && prefix == PREFIX_F3)))
        multiply(opcode, prefix, usable(first), usable(second), usable(third));
    else if (!third && has_memory && opcode == 0x4b && prefix != NO_PREFIX)
        move(usable(first), at, prefix == PREFIX_F3);
    else if (!third && !has_memory && opcode == 0x49 && prefix == PREFIX_F2 && !second)
        memset(usable(first)->row, 0, sizeof tiles->row);
    else if (!third && has_memory && opcode == 0x49 && prefix == NO_PREFIX && !first)
        configure((const uint8_t *)(at.base + at.index));
    else {
        demand(!third && code[4] == 0xc0 && opcode == 0x49 && prefix == NO_PREFIX, "this is no tile instruction");
        release();
    }
    saved[REG_RIP] += at.length;
}

__attribute__((constructor)) void amx_emulate(void) {
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = step, .sa_flags = SA_SIGINFO}, NULL);
}
