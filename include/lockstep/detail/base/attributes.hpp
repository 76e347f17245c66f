// The few compiler attributes that the library needs. None changes a layout or a definition.
#pragma once

#ifdef __CUDACC__
#define LOCKSTEP_DETAIL_HOST_DEVICE __host__ __device__
#else
#define LOCKSTEP_DETAIL_HOST_DEVICE
#endif

// Exceptions must keep one identity across shared objects built with -fvisibility=hidden.
#define LOCKSTEP_DETAIL_EXPORT __attribute__((visibility("default")))

// Keeps the building of messages out of the paths that take nanoseconds.
#define LOCKSTEP_DETAIL_COLD __attribute__((cold))
