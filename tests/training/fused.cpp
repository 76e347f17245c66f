#include "support/host_backend.hpp"
#include "training/training_suite.hpp"

LOCKSTEP_TRAINING_SUITE(test::shared_memory)
