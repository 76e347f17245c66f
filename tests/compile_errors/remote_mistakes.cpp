// The same as mistakes.cpp, for remote calls.
#include "lockstep/remote/registry.hpp"

struct request {
  int size;
#ifdef POINTER_IN_STRUCT
  const float* data;
#endif
};

#if defined(POINTER_PARAMETER)
using parameter = const request*;
#elif defined(WRITABLE_REFERENCE)
using parameter = request&;
#else
using parameter = request;
#endif

const lockstep::remote::function<int(parameter)> size_of{"size"};

#ifdef UNFIT_HANDLER
void add_to(lockstep::remote::registry& functions) {
  functions.add(size_of, [](const std::string& /*text*/) { return 0; });
}
#endif
