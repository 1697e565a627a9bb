// The library allocates nothing: its caller asks how many bytes a call needs, and passes them in.
#pragma once

#include <omp.h>

#include "simd.h"

namespace freesam {

// Allocates from a workspace. With a null base it only measures the size.
struct Arena {
  char* base;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* part = base ? reinterpret_cast<T*>(base + used) : nullptr;
    used += round_up(count * sizeof(T), 64);
    return part;
  }
};

// Calls run(shared arena, own arena) on each thread. It is first called with arenas that only measure, and
// must then do no work. A null workspace asks for its size in bytes.
template <class Run>
int64_t in_parallel(int64_t threads, char* workspace, Run run) {
  Arena common{nullptr}, each{nullptr};
  run(common, each);
  if (!workspace) return common.used + threads * each.used;
#pragma omp parallel num_threads(threads)
  {
    Arena shared{workspace}, own{workspace + common.used + omp_get_thread_num() * each.used};
    run(shared, own);
  }
  return 0;
}

}  // namespace freesam
