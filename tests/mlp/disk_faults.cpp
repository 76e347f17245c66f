// Preloaded into a trainer, this strikes one rank at its Nth flush, rename or removal of a file.
//   DISK_FAULT=kill|full  DISK_FAULT_RANK=R  DISK_FAULT_AT=N
// A job that its launcher has restarted is left in peace. DISK_FAULT=no-data-sets hides those that Debian installs.
// DISK_FAULT=kill-at-line kills the processes that began as ranks 0 and 1, each before its Nth line on stdout.
#include <dlfcn.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

namespace {

std::string_view variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

bool strikes_now() {
  static long calls = 0;
  if (variable("DISK_FAULT", "") == "kill-at-line") return false;
  const bool is_target =
      variable("RANK", "0") == variable("DISK_FAULT_RANK", "0") && variable("TORCHELASTIC_RESTART_COUNT", "0") == "0";
  return is_target && std::to_string(++calls) == variable("DISK_FAULT_AT", "");
}

template <class... Arguments>
int intercept(const char* name, Arguments... arguments) {
  if (strikes_now()) {
    if (variable("DISK_FAULT", "") == "kill") std::raise(SIGKILL);
    errno = ENOSPC;
    return -1;
  }
  return reinterpret_cast<int (*)(Arguments...)>(::dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

// Under names of their own, so that they need not repeat the C library's declarations.
int faulty_fsync(int descriptor) __asm__("fsync");
int faulty_rename(const char* from, const char* to) __asm__("rename");
int faulty_unlink(const char* path) __asm__("unlink");
int faulty_access(const char* path, int mode) __asm__("access");
int faulty_fputs(const char* text, std::FILE* stream) __asm__("fputs");

int faulty_fsync(int descriptor) { return intercept("fsync", descriptor); }
int faulty_rename(const char* from, const char* to) { return intercept("rename", from, to); }
int faulty_unlink(const char* path) { return intercept("unlink", path); }

int faulty_access(const char* path, int mode) {
  const bool hidden =
      variable("DISK_FAULT", "") == "no-data-sets" && std::string_view(path).rfind("/usr/share/datasets", 0) == 0;
  return reinterpret_cast<int (*)(const char*, int)>(::dlsym(RTLD_NEXT, "access"))(hidden ? "" : path, mode);
}

int faulty_fputs(const char* text, std::FILE* stream) {
  static long lines = 0;
  const bool is_target = variable("DISK_FAULT", "") == "kill-at-line" && stream == stdout &&
                         (variable("RANK", "") == "0" || variable("RANK", "") == "1");
  if (is_target && std::to_string(++lines) == variable("DISK_FAULT_AT", "")) std::raise(SIGKILL);
  return reinterpret_cast<int (*)(const char*, std::FILE*)>(::dlsym(RTLD_NEXT, "fputs"))(text, stream);
}
