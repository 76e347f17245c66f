// nvcc spends most of a file's time on the library's headers, so all cases for a card are compiled together.
#include "cuda/gpu/backend.cpp"
#include "cuda/gpu/device_cases.cpp"
#include "cuda/gpu/step_cases.cpp"
#include "cuda/gpu/thrust.cu"
#include "cuda/shared_suites.cpp"
