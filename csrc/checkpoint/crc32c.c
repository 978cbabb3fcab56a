/* CRC32C (Castagnoli; RFC 3720), by the processor's instruction where it has one. */
#include <pthread.h>
#include <string.h>

#include "base/system.h"
#include "checkpoint/stream.h"

static uint32_t table[256]; /* Constant once filled. */

static void fill_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = (crc >> 1) ^ (crc & 1 ? 0x82f63b78U : 0);
        table[byte] = crc;
    }
}

static uint32_t advance_portable(uint32_t crc, const uint8_t *data, size_t nbytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, fill_table);
    for (size_t i = 0; i < nbytes; i++)
        crc = (crc >> 8) ^ table[(crc ^ data[i]) & 0xff];
    return crc;
}

#if defined(__x86_64__)
#define HAS_INSTRUCTION __builtin_cpu_supports("sse4.2")
#define INSTRUCTION(crc, word) __asm__("crc32q %1, %0" : "+r"(crc) : "rm"(word))
#elif defined(__aarch64__)
#define HAS_INSTRUCTION mp_has_arm_crc32()
#define INSTRUCTION(crc, word)                                                                     \
    __asm__(".arch_extension crc\ncrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word))
#else
#define HAS_INSTRUCTION 0
#define INSTRUCTION(crc, word) ((void)(word))
#endif

/* Checksums `lanes` adjacent blocks at once. The instruction takes three cycles but can start in
 * every one, and separate blocks fill that pipeline with no need to combine their results. */
static inline void checksum_lanes(const uint8_t *data, size_t nbytes, size_t lanes, uint8_t *out) {
    uint64_t crc[4] = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX};
    size_t whole = HAS_INSTRUCTION ? nbytes - nbytes % 8 : 0;
    for (size_t at = 0; at < whole; at += 8) {
        for (size_t lane = 0; lane < lanes; lane++) {
            uint64_t word;
            memcpy(&word, data + lane * nbytes + at, sizeof word);
            INSTRUCTION(crc[lane], word);
        }
    }
    for (size_t lane = 0; lane < lanes; lane++) {
        const uint8_t *rest = data + lane * nbytes + whole;
        uint32_t checksum = (uint32_t)crc[lane];
        checksum = ~(whole == nbytes ? checksum : advance_portable(checksum, rest, nbytes - whole));
        memcpy(out + lane * sizeof checksum, &checksum, sizeof checksum);
    }
}

uint32_t mp_crc32c_portable(const void *data, size_t nbytes) {
    return ~advance_portable(UINT32_MAX, data, nbytes);
}

uint32_t mp_crc32c(const void *data, size_t nbytes) {
    uint32_t checksum;
    checksum_lanes(data, nbytes, 1, (uint8_t *)&checksum);
    return checksum;
}

void mp_crc32c_blocks(const void *data, size_t nbytes, size_t block_nbytes, void *out) {
    const uint8_t *from = data;
    uint8_t *to = out;
    size_t at = 0;
    for (; nbytes - at >= 4 * block_nbytes; at += 4 * block_nbytes, to += 4 * sizeof(uint32_t))
        checksum_lanes(from + at, block_nbytes, 4, to);
    for (; nbytes - at >= 2 * block_nbytes; at += 2 * block_nbytes, to += 2 * sizeof(uint32_t))
        checksum_lanes(from + at, block_nbytes, 2, to);
    for (; at < nbytes; at += block_nbytes, to += sizeof(uint32_t))
        checksum_lanes(from + at, nbytes - at < block_nbytes ? nbytes - at : block_nbytes, 1, to);
}

void mp_crc32c_copy(const mp_lane *lanes, size_t nbytes, uint32_t *out) {
    uint64_t crc[MP_LANES] = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX};
    bool has_instruction = HAS_INSTRUCTION;
    for (size_t at = 0; at < nbytes; at += MP_LINE_NBYTES) {
        for (size_t lane = 0; lane < MP_LANES; lane++) {
            const uint8_t *from = lanes[lane].from + at;
            __builtin_prefetch(from + lanes[lane].ahead, 0, 2);
            for (size_t i = 0; has_instruction && i < MP_LINE_NBYTES; i += sizeof(uint64_t)) {
                uint64_t word;
                memcpy(&word, from + i, sizeof word);
                INSTRUCTION(crc[lane], word);
            }
            mp_copy_line(lanes[lane].to + at, from);
        }
    }
    for (size_t lane = 0; lane < MP_LANES; lane++)
        out[lane] =
            has_instruction ? ~(uint32_t)crc[lane] : mp_crc32c_portable(lanes[lane].from, nbytes);
}
