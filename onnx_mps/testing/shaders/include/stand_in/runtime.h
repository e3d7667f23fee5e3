// What a compiled shader and runtime.cpp know of each other.
#pragma once

namespace stand_in {
constexpr unsigned simd_width = 32;

// Named after the attributes by which a kernel asks for them.
struct Thread {
  unsigned thread_position_in_grid[3], thread_position_in_threadgroup[3], threadgroup_position_in_grid[3];
  unsigned threads_per_grid[3], threads_per_threadgroup[3], threadgroups_per_grid[3];
  unsigned dispatch_threads_per_threadgroup[3];
  unsigned thread_index_in_threadgroup, thread_index_in_simdgroup, simdgroup_index_in_threadgroup;
  unsigned simdgroups_per_threadgroup, threads_per_simdgroup, thread_execution_width;
};

// The values that the lanes of a SIMD group brought to one call.
struct Meeting {
  alignas(16) char values[simd_width][16];
  unsigned present;  // a bit per lane
  bool has_result;   // the first lane to go on reduces for all
  alignas(16) char result[16];
};

using Kernel = void (*)(void* const* buffers, const Thread& thread);

extern "C" {
// Runs a whole grid. Returns null, or what went wrong.
const char* dispatch(Kernel kernel, void* const* buffers, const unsigned* threads, const unsigned* group_size);

unsigned current_lane();
void* lane_value();
// Waits for the other lanes, having put a value in lane_value(). `line` tells calls in different branches apart.
Meeting& meet_lanes(int line);
void wait_for_threadgroup();
void* threadgroup_memory(unsigned variable, unsigned long bytes);
}
}  // namespace stand_in
