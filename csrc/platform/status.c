/* The library's version, and its errors in words. */
#include <stdarg.h>
#include <stdio.h>

#include "platform.h"

const char *hdcc_version(void) { return HDCC_VERSION; }

const char *hdcc_message(hdcc_status status) {
  switch (status) {
    case HDCC_OK: return "no error";
    case HDCC_BAD_ARGUMENT: return "an argument is missing or out of range";
    case HDCC_NO_MEMORY: return "out of memory";
    case HDCC_UNREADABLE: return "the file cannot be read";
    case HDCC_NOT_AN_ARTIFACT: return "not an hdcc artifact";
    case HDCC_UNKNOWN_VERSION: return "unknown format version";
    case HDCC_DAMAGED: return "damaged";
    case HDCC_MALFORMED: return "malformed";
    case HDCC_OVER_LIMIT: return "over a limit";
    case HDCC_MAY_OVERFLOW: return "a value could overflow";
    case HDCC_UNKNOWN_ISA: return "no such kernel set on this CPU";
    case HDCC_BAD_STATE: return "not a stream state of this program";
    case HDCC_BAD_INPUT: return "an input value is not finite, or is too large";
    case HDCC_TOO_LONG: return "a sequence may have at most 2^30 tokens";
    case HDCC_OVERLAP: return "the output overlaps the input without being the same rows";
    case HDCC_OTHER_KIND: return "another kind of artifact";
    case HDCC_BAD_TOKEN: return "a token is not in the vocabulary";
    case HDCC_CONTEXT_FULL: return "the tokens do not fit in the model's context";
    case HDCC_ALL_MASKED: return "every token is masked, so none can be sampled";
    case HDCC_UNWRITABLE: return "the writer failed";
  }
  return "unknown status";
}

hdcc_status hdcc_refuse(hdcc_detail *detail, hdcc_status status, const char *format, ...) {
  if (!detail) return status;
  size_t used = (size_t)snprintf(detail->text, sizeof detail->text, "%s: ", hdcc_message(status));
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(detail->text + used, sizeof detail->text - used, format, arguments);
  va_end(arguments);
  for (char *c = detail->text; *c; c++)
    if (*c < ' ' || *c > '~') *c = '?';
  return status;
}
