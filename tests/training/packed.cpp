// This file is built with -Ofast, as some trainers are.
#include "support/host_backend.hpp"
#include "training/int8_suite.hpp"
#include "training/training_suite.hpp"

LOCKSTEP_TRAINING_SUITE(test::packed_buckets)
LOCKSTEP_INT8_SUITE(test::packed_buckets)
