/* Finds stop strings in the bytes of a reply, as docs/spec/sampling.md has it. */
#include "../platform/platform.h"

const char *hdcc_find_stop(const char *text, size_t size, const char *const *stops, size_t count,
                           size_t *shown) {
  const char *found = NULL;
  size_t found_at = 0, found_end = SIZE_MAX, held_from = size;
  for (size_t i = 0; i < count; i++) {
    const size_t length = strlen(stops[i]);
    for (size_t at = 0; length && at < size; at++) {
      if (text[at] != *stops[i] || memcmp(text + at, stops[i], smaller(length, size - at)))
        continue;
      const size_t end = at + length;
      if (end > size)
        held_from = smaller(held_from, at);
      else if (end < found_end || (end == found_end && at < found_at))
        found = stops[i], found_at = at, found_end = end;
      break; /* a later match of the same string ends later */
    }
  }
  *shown = found ? found_at : held_from;
  return found;
}
