// Runs one dispatch under AddressSanitizer, with each buffer in an allocation of exactly its size.
// Usage: host LIBRARY ENTRY THREADS(3) GROUP_SIZE(3) FILE... with one file per buffer, which is read and written back.
#include <dlfcn.h>
#include <stand_in/runtime.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

constexpr int first_file = 9, max_buffers = 31;

int main(int argc, char** argv) {
  const auto kernel = reinterpret_cast<stand_in::Kernel>(dlsym(dlopen(argv[1], RTLD_NOW), argv[2]));
  unsigned sizes[6];
  for (int i = 0; i < 6; ++i) sizes[i] = std::strtoul(argv[3 + i], nullptr, 10);

  char** paths = argv + first_file;
  const int count = argc - first_file;
  void* buffers[max_buffers];
  size_t bytes[max_buffers];
  for (int i = 0; i < count; ++i) {
    FILE* file = std::fopen(paths[i], "rb");
    std::fseek(file, 0, SEEK_END);
    bytes[i] = std::ftell(file);
    std::rewind(file);
    posix_memalign(&buffers[i], 32, bytes[i]);
    std::fread(buffers[i], 1, bytes[i], file);
    std::fclose(file);
    for (int earlier = 0; earlier < i; ++earlier)
      if (!std::strcmp(paths[earlier], paths[i])) buffers[i] = buffers[earlier];
  }

  if (const char* fault = stand_in::dispatch(kernel, buffers, sizes, sizes + 3)) {
    std::fputs(fault, stderr);
    return 1;
  }

  for (int i = 0; i < count; ++i) {
    FILE* file = std::fopen(paths[i], "wb");
    std::fwrite(buffers[i], 1, bytes[i], file);
    std::fclose(file);
  }
}
