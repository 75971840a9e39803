/* Finds stop strings in the bytes of a reply, as docs/spec/sampling.md has it. */
#include "../platform/platform.h"

/* The first place from which the text agrees with the stop until either ends, or else `size`. */
static size_t first_agreement(const char *text, size_t size, hdcc_stop stop) {
  for (size_t at = 0; stop.size && at < size; at++)
    if (text[at] == *stop.bytes && !memcmp(text + at, stop.bytes, smaller(stop.size, size - at)))
      return at;
  return size;
}

const hdcc_stop *hdcc_find_stop(const char *text, size_t size, const hdcc_stop *stops, size_t count,
                                size_t *shown) {
  const hdcc_stop *found = NULL;
  size_t found_end = SIZE_MAX, held_from = size;
  for (size_t i = 0; i < count; i++) {
    const size_t at = first_agreement(text, size, stops[i]), end = at + stops[i].size;
    if (at == size || end > size)
      held_from = smaller(held_from, at);
    else if (!found || end < found_end || (end == found_end && stops[i].size > found->size))
      found = &stops[i], found_end = end;
  }
  *shown = found ? found_end - found->size : held_from;
  return found;
}
