// The cases about kernels, collectives and rows that a card and a rehearsal both run.
#include "cuda/collectives.cpp"
#include "cuda/gpu/groups.cpp"
#include "cuda/kernels.cpp"
#include "cuda/large.cpp"
#include "rows/on_gpu.cpp"
