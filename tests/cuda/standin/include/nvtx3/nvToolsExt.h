// Stands in for NVTX's ranges.
#pragma once

int nvtxRangePushA(const char* name);
int nvtxRangePop();
