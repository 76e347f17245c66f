// Data-parallel training on one host, with only the standard library and POSIX.
// sharded.hpp, pipeline.hpp and remote.hpp are apart.
#pragma once

#include "lockstep/batch_norm.hpp"
#include "lockstep/data/batch_sampler.hpp"
#include "lockstep/data/document_blocks.hpp"
#include "lockstep/data/length_samplers.hpp"
#include "lockstep/data/loader.hpp"
#include "lockstep/data/pad_collate.hpp"
#include "lockstep/data/weighted_sampler.hpp"
#include "lockstep/data_parallel.hpp"
#include "lockstep/host.hpp"
#include "lockstep/job.hpp"
#include "lockstep/loss_scaler.hpp"
#include "lockstep/metrics.hpp"
#include "lockstep/report.hpp"
#include "lockstep/seed.hpp"
#include "lockstep/sparse.hpp"
