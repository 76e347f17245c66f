// The few compiler attributes that the library needs. None changes a layout, or what a function does.
#pragma once

#ifdef __CUDACC__
#define LOCKSTEP_DETAIL_HOST_DEVICE __host__ __device__
#else
#define LOCKSTEP_DETAIL_HOST_DEVICE
#endif

// Exceptions must keep one identity across shared objects built with -fvisibility=hidden.
#define LOCKSTEP_DETAIL_EXPORT __attribute__((visibility("default")))

// For code that runs rarely: it stays out of the paths that take nanoseconds, and is quicker to compile.
#define LOCKSTEP_DETAIL_COLD __attribute__((cold))

// GCC takes whatever follows a call of cold code for cold too, and would then optimise the program's training loop for
// size. So a public function that always reaches cold code hides its body from its callers.
#if defined(__clang__)
#define LOCKSTEP_DETAIL_OPAQUE __attribute__((noinline))
#else
#define LOCKSTEP_DETAIL_OPAQUE __attribute__((noipa))
#endif

// Marks the body of a function that a public header declares. By default every file has its own inline copy.
#ifdef LOCKSTEP_SEPARATE_COMPILATION
#define LOCKSTEP_DETAIL_API LOCKSTEP_DETAIL_OPAQUE
#elif defined(__CUDACC_VER_MAJOR__) && __CUDACC_VER_MAJOR__ < 13
// That nvcc hands GCC the earlier declaration as inline, and GCC then warns of the attribute.
#define LOCKSTEP_DETAIL_API inline
#else
#define LOCKSTEP_DETAIL_API LOCKSTEP_DETAIL_OPAQUE inline
#endif
