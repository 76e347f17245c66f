// Preloaded into a launcher, this stops it once it has first sent the text of STALL_AFTER_SENDING to a socket.
#include <dlfcn.h>
#include <sys/types.h>

#include <csignal>
#include <cstdlib>
#include <string_view>

// Under a name of its own, so that it need not repeat the C library's declaration.
ssize_t stalling_send(int socket, const char* data, std::size_t size, int flags) __asm__("send");

ssize_t stalling_send(int socket, const char* data, std::size_t size, int flags) {
  static const char* awaited = std::getenv("STALL_AFTER_SENDING");
  const ssize_t sent =
      reinterpret_cast<decltype(&stalling_send)>(::dlsym(RTLD_NEXT, "send"))(socket, data, size, flags);
  if (awaited != nullptr && std::string_view(data, size).find(awaited) != std::string_view::npos) {
    awaited = nullptr;
    std::raise(SIGSTOP);
  }
  return sent;
}
