/* What comes first in loading any artifact: the options, and whether the file is of its kind. */
#include <stdlib.h>

#include "load.h"

hdcc_status hdcc_choose_kernels(const hdcc_options **options, const kernel_set **kernels,
                                hdcc_detail *detail) {
  static const hdcc_options DEFAULTS = {0};
  if (!*options) *options = &DEFAULTS;
  const char *isa = (*options)->isa ? (*options)->isa : getenv("HDCC_ISA");
  *kernels = hdcc_find_kernels(isa);
  return *kernels ? HDCC_OK : hdcc_refuse(detail, HDCC_UNKNOWN_ISA, "%.40s", isa);
}

hdcc_status hdcc_check_start(const uint8_t *file, uint64_t size, uint32_t version,
                             hdcc_detail *detail) {
  program_header header; /* a model's header has the same start and size */
  if (size < sizeof header.magic || memcmp(file, ARTIFACT_MAGIC, sizeof header.magic))
    return hdcc_refuse(detail, HDCC_NOT_AN_ARTIFACT, "%s",
                       size >= 2 && !memcmp(file, "PK", 2)
                           ? "it looks like an .npz: compile it first"
                           : "it does not begin like one");
  if (size < sizeof header + DIGEST_SIZE)
    return hdcc_refuse(detail, HDCC_DAMAGED, "cut short at %u bytes", (unsigned)size);
  memcpy(&header, file, sizeof header);
  if (header.version == version) return HDCC_OK;
  if (header.version == PROGRAM_VERSION)
    return hdcc_refuse(detail, HDCC_OTHER_KIND, "it is a mesh, and not a whole model");
  if (header.version == MODEL_VERSION)
    return hdcc_refuse(detail, HDCC_OTHER_KIND, "it is a whole model, and not a mesh");
  return hdcc_refuse(detail, HDCC_UNKNOWN_VERSION, "%u, and this library reads %d and %d",
                     (unsigned)header.version, PROGRAM_VERSION, MODEL_VERSION);
}

hdcc_status hdcc_unread(const uint8_t *buffer, hdcc_detail *detail) {
  return buffer ? hdcc_refuse(detail, HDCC_UNREADABLE, "it changed or failed while being read")
                : hdcc_refuse(detail, HDCC_NO_MEMORY, "no room to read the file");
}
