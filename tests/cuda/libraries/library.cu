// The same library, for nvcc.
#include "cuda/libraries/library.cpp"
