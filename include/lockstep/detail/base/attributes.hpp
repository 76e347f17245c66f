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

// Marks the body of a function that a public header declares. By default every file has its own inline copy.
#ifdef LOCKSTEP_SEPARATE_COMPILATION
#define LOCKSTEP_DETAIL_API
#else
#define LOCKSTEP_DETAIL_API inline
#endif
