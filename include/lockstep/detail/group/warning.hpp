// Warnings in a rank's name.
#pragma once

#include "lockstep/detail/group/group.hpp"

namespace lockstep::detail {

/// For what is most likely a mistake, but which a program may do on purpose.
template <class... Pieces>
LOCKSTEP_DETAIL_COLD void warn_as(const group& members, const Pieces&... pieces) {
  members.monitor().warn(concat("warning: rank ", members.job_rank().value(), ": ", pieces...));
}

}  // namespace lockstep::detail
