// The bodies of the checkpoint headers. With LOCKSTEP_SEPARATE_COMPILATION, exactly one file of a program that uses
// them includes this. Only that file needs nlohmann/json.
#pragma once

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#error "define LOCKSTEP_SEPARATE_COMPILATION for every file of the program, or do not include a src.hpp"
#endif

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/checkpoint/safetensors.hpp"

// After the declarations.
#include "lockstep/detail/api/checkpoint.ipp"
#include "lockstep/detail/api/safetensors.ipp"
