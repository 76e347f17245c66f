// Compiles and links only if the package brings threads and the dynamic loader along.
#include <dlfcn.h>

#include <thread>

int main() {
  std::thread([] { dlerror(); }).join();
}
