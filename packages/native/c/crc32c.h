#pragma once

#include <stddef.h>
#include <stdint.h>

// Runs the CRC-32C register over the bytes, with no inversion before or after.
uint32_t crc32c_update(uint32_t crc, const uint8_t *data, size_t length);
