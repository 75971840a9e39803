/* Reading the entries of a file of vectors from standard input, and failing on one. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "float_modes.h"
#include "hdcc.h"

enum { MAX_SETS = 8 };

typedef struct {
  unsigned char *bytes;
  size_t size;
} buffer;

static char name[100]; /* of the last artifact */
static unsigned sets;
static hdcc_threads *pool;

static void require(bool holds, const char *isa, const char *what) {
  if (holds) return;
  printf("FAILED %s, %s: %s\n", name, isa ? isa : "reading", what);
  exit(1);
}

/* Exactly so many bytes, so that a sanitizer sees any access past them. */
static void *allocate(size_t size) {
  void *memory = calloc(size ? size : 1, 1);
  require(memory, NULL, "out of memory");
  return memory;
}

static void replace(buffer *old, buffer with) {
  free(old->bytes);
  *old = with;
}

static bool same(buffer a, buffer b) {
  return a.size == b.size && !memcmp(a.bytes, b.bytes, a.size);
}

static long read_number(void) {
  long n;
  require(scanf("%ld", &n) == 1, NULL, "expected a number");
  return n;
}

static buffer read_bytes(void) {
  size_t size = (size_t)read_number();
  buffer read = {allocate(size), size};
  for (size_t digits = 0; digits < 2 * size;) {
    int c = getchar();
    require(c != EOF, NULL, "expected bytes");
    if (c > ' ')
      read.bytes[digits / 2] |= (unsigned char)((c % 16 + c / 64 * 9) << (~digits & 1) * 4);
    digits += c > ' ';
  }
  return read;
}

static buffer read_words(size_t size, size_t word_size) {
  buffer words = {allocate(size), size};
  for (size_t at = 0; at < size; at += word_size) {
    unsigned long long word;
    require(scanf("%llx", &word) == 1, NULL, "expected a word");
    memcpy(words.bytes + at, &word, word_size);
  }
  return words;
}
