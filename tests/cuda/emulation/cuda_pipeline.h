// Stands in for CUDA's header of this name. A copy spoils its target at once and arrives only when it is waited
// for, so a wait that is missing, or a copy that starts too early, gives a wrong result.
#pragma once

#include <cstddef>

void __pipeline_memcpy_async(void* to, const void* from, size_t bytes);
void __pipeline_commit();
void __pipeline_wait_prior(size_t batches);
