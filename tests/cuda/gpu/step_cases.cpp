// nvcc spends most of a file's time on the library's headers, so small files are compiled together.
#include "cuda/allocator.cpp"
#include "cuda/graphs.cpp"
#include "cuda/int8.cpp"
#include "cuda/wire.cpp"
