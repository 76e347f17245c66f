// The engine for GPUs, compiled once. Include it in one file for nvcc, in a program that defines
// LOCKSTEP_SEPARATE_COMPILATION in every file. Its other files can then train on a `cuda::communicator` without nvcc.
#pragma once

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#error "define LOCKSTEP_SEPARATE_COMPILATION in every file of a program that includes lockstep/cuda/src.cuh"
#endif

#include "lockstep/cuda/cuda.cuh"
#include "lockstep/cuda/rows.cuh"

LOCKSTEP_DETAIL_INSTANTIATE_HANDLES(template, lockstep::cuda::transport)
