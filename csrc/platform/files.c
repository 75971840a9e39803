/* Reading files of any size, by paths that on Windows are UTF-8. */
#include "features.h"

#include <errno.h>
#include <stdio.h>

#include "platform.h"

#ifdef _WIN32
#include <stdlib.h>

#define seek_file _fseeki64
#define tell_file _ftelli64

static FILE *open_file(const char *path) {
  const int count = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, NULL, 0);
  wchar_t *wide = count ? malloc((size_t)count * sizeof *wide) : NULL;
  if (!wide) return errno = count ? ENOMEM : EILSEQ, NULL;
  MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, count);
  FILE *file = _wfopen(wide, L"rb");
  free(wide);
  return file;
}

#else
#define seek_file fseeko
#define tell_file ftello

static FILE *open_file(const char *path) { return fopen(path, "rb"); }
#endif

hdcc_status hdcc_file_size(const char *path, uint64_t *size, hdcc_detail *detail) {
  FILE *file = open_file(path);
  /* A folder opens, and fails only when it is read. */
  const bool readable = file && (fgetc(file) != EOF || !ferror(file));
  const int64_t end = readable && !seek_file(file, 0, SEEK_END) ? tell_file(file) : -1;
  const int error = errno;
  if (file) fclose(file);
  *size = (uint64_t)end;
  return end < 0 ? hdcc_refuse(detail, HDCC_UNREADABLE, "%s", strerror(error)) : HDCC_OK;
}

bool hdcc_read_file(const char *path, uint64_t at, size_t size, uint8_t *into) {
  FILE *file = open_file(path);
  if (!file) return false;
  const bool whole = !seek_file(file, (int64_t)at, SEEK_SET) && fread(into, 1, size, file) == size;
  fclose(file);
  return whole;
}
