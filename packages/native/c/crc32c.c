#include "crc32c.h"

#include <string.h>

#include "addon.h"

#define POLYNOMIAL 0x82F63B78u
// The instruction takes three cycles and can start one each cycle, so three stripes of this length run side by side.
#define STRIPE_BYTES 128

static uint32_t byte_table[256];
// What each byte of the register becomes after a stripe of zeros.
static uint32_t stripe_table[4][256];

static uint32_t update_portable(uint32_t crc, const uint8_t *data, size_t length) {
  for (size_t i = 0; i < length; i++) crc = byte_table[(crc ^ data[i]) & 0xff] ^ (crc >> 8);
  return crc;
}

__attribute__((constructor)) static void fill_tables(void) {
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? POLYNOMIAL : 0);
    byte_table[byte] = crc;
  }
  static const uint8_t zeros[STRIPE_BYTES];
  for (uint32_t i = 0; i < 4 * 256; i++) {
    stripe_table[i / 256][i % 256] = update_portable((i % 256) << (i / 256 * 8), zeros, STRIPE_BYTES);
  }
}

#if defined(__x86_64__)
#include <nmmintrin.h>

static inline uint64_t word_at(const uint8_t *data) {
  uint64_t word;
  memcpy(&word, data, sizeof word);
  return word;
}

static inline uint64_t skip_stripe(uint64_t crc) {
  return stripe_table[0][crc & 0xff] ^ stripe_table[1][(crc >> 8) & 0xff] ^ stripe_table[2][(crc >> 16) & 0xff] ^
         stripe_table[3][(crc >> 24) & 0xff];
}

__attribute__((target("sse4.2"))) static uint32_t update_hardware(uint64_t crc, const uint8_t *data, size_t length) {
  for (; length >= 3 * STRIPE_BYTES; data += 3 * STRIPE_BYTES, length -= 3 * STRIPE_BYTES) {
    uint64_t second = 0, third = 0;
    for (size_t i = 0; i < STRIPE_BYTES; i += 8) {
      crc = _mm_crc32_u64(crc, word_at(data + i));
      second = _mm_crc32_u64(second, word_at(data + STRIPE_BYTES + i));
      third = _mm_crc32_u64(third, word_at(data + 2 * STRIPE_BYTES + i));
    }
    crc = skip_stripe(skip_stripe(crc) ^ second) ^ third;
  }
  for (; length >= 8; data += 8, length -= 8) crc = _mm_crc32_u64(crc, word_at(data));
  for (; length > 0; data++, length--) crc = _mm_crc32_u8((uint32_t)crc, *data);
  return (uint32_t)crc;
}
#endif

uint32_t crc32c_update(uint32_t crc, const uint8_t *data, size_t length) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("sse4.2")) return update_hardware(crc, data, length);
#endif
  return update_portable(crc, data, length);
}

static napi_value checksum(Call *call, uint32_t (*update)(uint32_t, const uint8_t *, size_t)) {
  uint32_t seed = (uint32_t)take_integer(call, INT32_MIN, UINT32_MAX);
  Bytes bytes = take_range(call);
  // Signed, so that JavaScript gets a small integer and allocates nothing.
  return call->failed ? NULL : give_number(call, (int32_t)update(seed, bytes.data, bytes.length));
}

EXPORT(crc32cUpdate, 4) { return checksum(call, crc32c_update); }

EXPORT(crc32cUpdatePortable, 4) { return checksum(call, update_portable); }
