// Runs a grid of shader threads on one CPU thread, a threadgroup at a time.
//
// A fiber runs threads to their end one after another. Only when a thread has to wait, at a barrier or a SIMD
// function, does it keep its fiber while another takes over, so kernels that never wait switch once per group.
#include <stand_in/runtime.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

namespace stand_in {
namespace {

constexpr size_t stack_bytes = 256 << 10;
constexpr size_t threadgroup_memory_limit = 32 << 10;
constexpr unsigned max_group_size = 1024;
constexpr int at_barrier = -1;

struct Context {
  void* registers[5];
};

struct Fiber {
  Context context;
  Thread thread;
  int waits_at;  // a source line, or at_barrier
};

struct SimdGroup {
  char offered[simd_width][16];  // for the next meeting, while other lanes still read the last
  Meeting meeting;
};

Kernel kernel;
void* const* buffers;
const char* fault;

Context scheduler;
Fiber* running;
std::vector<Fiber*> idle;

Thread group;  // the attributes that the running threadgroup's threads share
unsigned group_size, started;
bool backwards;
Fiber* waiting[max_group_size];
unsigned waiting_count;
SimdGroup simd_groups[max_group_size / simd_width];
std::map<unsigned, std::vector<char>> shared_variables;

// swapcontext makes a system call at every switch. These builtins cost a few instructions.
[[gnu::noipa]] void jump(Context& to) { __builtin_longjmp(to.registers, 1); }
[[gnu::noipa]] void switch_to(Context& to, Context& from) {
  if (!__builtin_setjmp(from.registers)) jump(to);
}

// Abandons the dispatch, and with it the fibers that are in the middle of a thread.
void fail(const char* cause) {
  fault = cause;
  jump(scheduler);
}

// Threads go first to last in some groups and last to first in others, so a missing barrier shows either way.
unsigned in_order(unsigned turn, unsigned count) { return backwards ? count - 1 - turn : turn; }

void place(Thread& thread, unsigned index) {
  thread.thread_index_in_threadgroup = index;
  thread.thread_index_in_simdgroup = index % simd_width;
  thread.simdgroup_index_in_threadgroup = index / simd_width;
  for (int axis = 0; axis < 3; ++axis) {
    const unsigned size = group.threads_per_threadgroup[axis], rest = index < size ? 0 : index / size;
    thread.thread_position_in_threadgroup[axis] = index - rest * size;
    thread.thread_position_in_grid[axis] = group.thread_position_in_grid[axis] + index - rest * size;
    index = rest;
  }
}

void fiber_main() {
  Fiber& self = *running;
  while (true) {
    self.thread = group;
    while (started < group_size) {
      place(self.thread, in_order(started++, group_size));
      kernel(buffers, self.thread);
    }
    idle.push_back(&self);
    switch_to(scheduler, self.context);
  }
}

[[gnu::noipa]] void enter_new_fiber() {
  static unsigned created;
  void* stack = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (stack == MAP_FAILED) fail("no memory is left for a thread's stack");
  mprotect(stack, 1, PROT_NONE);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = stack;
  start.uc_stack.ss_size = stack_bytes - created++ % 64 * 448;  // staggered, or all would share a few cache sets
  start.uc_link = nullptr;
  makecontext(&start, fiber_main, 0);
  running = new Fiber;
  setcontext(&start);
}

[[gnu::noipa]] void add_fiber() {
  if (!__builtin_setjmp(scheduler.registers)) enter_new_fiber();
}

void resume(Fiber* fiber) {
  running = fiber;
  if (!fault) switch_to(fiber->context, scheduler);
}

void wait_at(int place) {
  running->waits_at = place;
  waiting[running->thread.thread_index_in_threadgroup] = running;
  ++waiting_count;
  switch_to(scheduler, running->context);
}

void release(unsigned index) {
  Fiber* fiber = waiting[index];
  waiting[index] = nullptr;
  --waiting_count;
  resume(fiber);
}

// Lets the lanes at the earliest SIMD call go on, which has a branch finish before its lanes rejoin the rest.
bool release_earliest_lanes(unsigned simd_index) {
  Fiber** lanes = waiting + simd_index * simd_width;
  unsigned line = at_barrier, present = 0;
  for (unsigned lane = 0; lane < simd_width; ++lane) {
    if (!lanes[lane] || unsigned(lanes[lane]->waits_at) > line) continue;
    if (unsigned(lanes[lane]->waits_at) < line) present = 0;
    line = lanes[lane]->waits_at;
    present |= 1u << lane;
  }
  if (int(line) == at_barrier) return false;
  SimdGroup& simd = simd_groups[simd_index];
  std::memcpy(simd.meeting.values, simd.offered, sizeof simd.offered);
  simd.meeting.present = present;
  simd.meeting.has_result = false;
  for (unsigned turn = 0; turn < simd_width; ++turn) {
    const unsigned lane = in_order(turn, simd_width);
    if (present >> lane & 1) release(simd_index * simd_width + lane);
  }
  return true;
}

void run_group() {
  for (auto& [variable, memory] : shared_variables) std::ranges::fill(memory, 0xFF);
  for (started = 0; started < group_size && !fault;) {
    if (idle.empty()) {
      add_fiber();
    } else {
      Fiber* fiber = idle.back();
      idle.pop_back();
      resume(fiber);
    }
  }
  while (waiting_count && !fault) {
    const unsigned simd_count = group.simdgroups_per_threadgroup;
    for (unsigned turn = 0; turn < simd_count; ++turn)
      while (release_earliest_lanes(in_order(turn, simd_count))) continue;
    for (unsigned turn = 0; turn < group_size && waiting_count; ++turn)
      if (waiting[in_order(turn, group_size)]) release(in_order(turn, group_size));
  }
}

// The last group on an axis is smaller when the grid does not divide.
void select_group(unsigned long index) {
  backwards = index % 2 == 0;
  group_size = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const unsigned position = index % group.threadgroups_per_grid[axis];
    const unsigned full = group.dispatch_threads_per_threadgroup[axis], origin = position * full;
    index /= group.threadgroups_per_grid[axis];
    group.threadgroup_position_in_grid[axis] = position;
    group.thread_position_in_grid[axis] = origin;
    group_size *= group.threads_per_threadgroup[axis] = std::min(full, group.threads_per_grid[axis] - origin);
  }
  group.simdgroups_per_threadgroup = (group_size + simd_width - 1) / simd_width;
}

}  // namespace

const char* dispatch(Kernel entry, void* const* arguments, const unsigned* threads, const unsigned* full_size) {
  kernel = entry;
  buffers = arguments;
  fault = nullptr;
  shared_variables.clear();
  std::ranges::fill(waiting, nullptr);
  waiting_count = 0;
  group.threads_per_simdgroup = group.thread_execution_width = simd_width;
  unsigned long groups = 1;
  for (int axis = 0; axis < 3; ++axis) {
    group.threads_per_grid[axis] = threads[axis];
    group.dispatch_threads_per_threadgroup[axis] = full_size[axis];
    groups *= group.threadgroups_per_grid[axis] = (threads[axis] - 1) / full_size[axis] + 1;
  }
  for (unsigned long index = 0; index < groups && !fault; ++index) {
    select_group(index);
    run_group();
  }
  return fault;
}

unsigned current_lane() { return running->thread.thread_index_in_simdgroup; }

void* lane_value() { return simd_groups[running->thread.simdgroup_index_in_threadgroup].offered[current_lane()]; }

Meeting& meet_lanes(int line) {
  wait_at(line);
  return simd_groups[running->thread.simdgroup_index_in_threadgroup].meeting;
}

void wait_for_threadgroup() { wait_at(at_barrier); }

// Filled with NaN or -1 for each group, so that reading what nothing wrote shows in results.
void* threadgroup_memory(unsigned variable, unsigned long bytes) {
  auto [entry, is_new] = shared_variables.try_emplace(variable, bytes, 0xFF);
  if (is_new) {
    size_t total = 0;
    for (auto& [other, memory] : shared_variables) total += memory.size();
    if (total > threadgroup_memory_limit) fail("it uses more than 32 KB of threadgroup memory");
  }
  return entry->second.data();
}

// Shaders are built with g++'s checks for these two, which would otherwise kill the process with a signal.
extern "C" void __ubsan_handle_divrem_overflow_abort() { fail("an integer is divided by zero"); }
extern "C" void __ubsan_handle_type_mismatch_v1_abort() { fail("it accesses memory through a misaligned pointer"); }

}  // namespace stand_in
