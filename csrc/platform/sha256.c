/* SHA-256 (FIPS 180-4). Hashing is most of a load, so it uses the CPU's SHA instructions. */
#include "platform.h"

/* The fractional parts of the cube roots of the first 64 primes. */
static const uint32_t ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

/* The fractional parts of the square roots of the first 8 primes. */
static const uint32_t INITIAL[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};

typedef void compressor(uint32_t hash[8], const uint8_t *bytes, size_t blocks);

static uint32_t rotate(uint32_t n, int bits) { return n >> bits | n << (32 - bits); }

static void compress(uint32_t hash[8], const uint8_t *bytes, size_t blocks) {
  for (; blocks; blocks--, bytes += 64) {
    uint32_t w[64];
    for (int i = 0; i < 16; i++) w[i] = __builtin_bswap32(read_u32(bytes + 4 * i));
    for (int i = 16; i < 64; i++) {
      uint32_t far = w[i - 15], near = w[i - 2];
      w[i] = w[i - 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) + w[i - 7] +
             (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
    }
    uint32_t a = hash[0], b = hash[1], c = hash[2], d = hash[3];
    uint32_t e = hash[4], f = hash[5], g = hash[6], h = hash[7];
    for (int i = 0; i < 64; i++) {
      uint32_t lower = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + (g ^ (e & (f ^ g))) +
                       ROUND_CONSTANTS[i] + w[i];
      uint32_t upper = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) | (c & (a | b)));
      h = g, g = f, f = e, e = d + lower, d = c, c = b, b = a, a = lower + upper;
    }
    hash[0] += a, hash[1] += b, hash[2] += c, hash[3] += d;
    hash[4] += e, hash[5] += f, hash[6] += g, hash[7] += h;
  }
}

#ifdef __x86_64__
#include <immintrin.h>

__attribute__((target("sha,ssse3"))) static void compress_x86(uint32_t hash[8],
                                                              const uint8_t *bytes, size_t blocks) {
  static const int ORDER[8] = {5, 4, 1, 0, 7, 6, 3, 2}; /* the instructions want FEBA and HGDC */
  const __m128i swap = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
  uint32_t lanes[8];
  for (int i = 0; i < 8; i++) lanes[i] = hash[ORDER[i]];
  __m128i halves[2];
  memcpy(halves, lanes, sizeof lanes);
  for (; blocks; blocks--, bytes += 64) {
    __m128i abef = halves[0], cdgh = halves[1], w[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) {
      if (i < 4) {
        w[i] = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(bytes + 16 * i)), swap);
      } else {
        __m128i partial = _mm_add_epi32(_mm_sha256msg1_epu32(w[i - 4], w[i - 3]),
                                        _mm_alignr_epi8(w[i - 1], w[i - 2], 4));
        w[i] = _mm_sha256msg2_epu32(partial, w[i - 1]);
      }
      __m128i four =
          _mm_add_epi32(w[i], _mm_loadu_si128((const __m128i *)(ROUND_CONSTANTS + 4 * i)));
      cdgh = _mm_sha256rnds2_epu32(cdgh, abef, four);
      abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(four, 8));
    }
    halves[0] = _mm_add_epi32(halves[0], abef);
    halves[1] = _mm_add_epi32(halves[1], cdgh);
  }
  memcpy(lanes, halves, sizeof lanes);
  for (int i = 0; i < 8; i++) hash[ORDER[i]] = lanes[i];
}

#elif defined(__aarch64__)
#include <arm_neon.h>

#ifdef __clang__
__attribute__((target("sha2")))
#else
__attribute__((target("+crypto")))
#endif
static void compress_arm(uint32_t hash[8], const uint8_t *bytes, size_t blocks) {
  uint32x4_t halves[2] = {vld1q_u32(hash), vld1q_u32(hash + 4)};
  for (; blocks; blocks--, bytes += 64) {
    uint32x4_t abcd = halves[0], efgh = halves[1], w[16];
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) {
      if (i < 4) {
        w[i] = vreinterpretq_u32_u8(vrev32q_u8(vld1q_u8(bytes + 16 * i)));
      } else {
        w[i] = w[i - 4];
        __asm__("sha256su0 %0.4s, %1.4s" : "+w"(w[i]) : "w"(w[i - 3]));
        __asm__("sha256su1 %0.4s, %1.4s, %2.4s" : "+w"(w[i]) : "w"(w[i - 2]), "w"(w[i - 1]));
      }
      uint32x4_t four = w[i] + vld1q_u32(ROUND_CONSTANTS + 4 * i), before = abcd;
      __asm__("sha256h %q0, %q1, %2.4s" : "+w"(abcd) : "w"(efgh), "w"(four));
      __asm__("sha256h2 %q0, %q1, %2.4s" : "+w"(efgh) : "w"(before), "w"(four));
    }
    halves[0] += abcd;
    halves[1] += efgh;
  }
  memcpy(hash, halves, sizeof halves);
}
#endif

void hdcc_sha256(const uint8_t *bytes, size_t size, uint8_t digest[DIGEST_SIZE]) {
  compressor *bulk = compress;
#ifdef __x86_64__
  if (hdcc_cpu_features() & CPU_SHA) bulk = compress_x86;
#elif defined(__aarch64__)
  if (hdcc_cpu_features() & CPU_SHA) bulk = compress_arm;
#endif
  uint32_t hash[8];
  memcpy(hash, INITIAL, sizeof hash);
  bulk(hash, bytes, size / 64);

  uint8_t tail[128] = {0};
  size_t left = size % 64, padded = left < 56 ? 64 : 128;
  memcpy(tail, bytes + size - left, left);
  tail[left] = 0x80;
  uint64_t length = __builtin_bswap64((uint64_t)size * 8);
  memcpy(tail + padded - 8, &length, 8);
  compress(hash, tail, padded / 64);
  for (int i = 0; i < 8; i++) write_u32(digest + 4 * i, __builtin_bswap32(hash[i]));
}

bool hdcc_is_sealed(const uint8_t *bytes, size_t size) {
  uint8_t digest[DIGEST_SIZE];
  hdcc_sha256(bytes, size - DIGEST_SIZE, digest);
  return !memcmp(digest, bytes + size - DIGEST_SIZE, DIGEST_SIZE);
}
