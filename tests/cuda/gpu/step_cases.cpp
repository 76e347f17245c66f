// The cases about steps that a card and a rehearsal both run.
#include "cuda/allocator.cpp"
#include "cuda/graphs.cpp"
#include "cuda/int8.cpp"
#include "cuda/wire.cpp"
