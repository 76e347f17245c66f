// nvcc spends most of a file's time on the library's headers, so all cases for a card are compiled together.
// They come in the order of a rehearsal's, in which no name shadows an earlier one.
// clang-format off
#include "cuda/gpu/backend.cpp"
#include "cuda/gpu/step_cases.cpp"
#include "cuda/gpu/device_cases.cpp"
#include "cuda/shared_suites.cpp"
#include "cuda/gpu/thrust.cu"
// clang-format on
