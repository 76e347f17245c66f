// two_libraries FIRST.so SECOND.so: loads both into one namespace, and runs each one's kernels on each one's
// connection.
#include <dlfcn.h>

#include <cstdio>
#include <vector>

int main(int argc, char** argv) {
  using world_user = double (*)(void*);
  std::vector<void*> libraries;
  for (int i = 1; i < argc; ++i) {
    libraries.push_back(dlopen(argv[i], RTLD_NOW | RTLD_GLOBAL));
    if (libraries.back() == nullptr) return std::fprintf(stderr, "%s\n", dlerror()), 1;
  }
  int right = 0;
  for (void* connects : libraries) {
    for (void* launches : libraries) {
      const auto with_world = reinterpret_cast<double (*)(world_user)>(dlsym(connects, "with_world"));
      right += with_world(reinterpret_cast<world_user>(dlsym(launches, "use_world"))) == 100 ? 1 : 0;
    }
  }
  std::printf("%d of 4 pairings gave the right norm\n", right);
  return right == 4 && libraries[0] != libraries[1] ? 0 : 1;
}
