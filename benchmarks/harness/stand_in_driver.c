// A libcuda.so.1 that loads and launches nothing, and reports each launch to a callback.

#include <stdint.h>
#include <string.h>

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
} Config;

void (*on_launch)(void *function, const Config *config, void **parameters);
int capability, most_shared_bytes;
static intptr_t handles;

static int new_handle(void **handle) {
  *handle = (void *)__atomic_add_fetch(&handles, 1, __ATOMIC_RELAXED);
  return 0;
}

int cuLaunchKernelEx(const Config *config, void *function, void **parameters, void **extra) {
  if (config->shared_bytes > most_shared_bytes || config->block[0] > 1024) return 1;
  if (on_launch) on_launch(function, config, parameters);
  return 0;
}

int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned u, unsigned v,
                   unsigned w, unsigned shared_bytes, void *stream, void **parameters, void **extra) {
  Config config = {{x, y, z}, {u, v, w}, shared_bytes, stream};
  return cuLaunchKernelEx(&config, function, parameters, extra);
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  switch (attribute) {
  case 75: *value = capability / 10; break;
  case 76: *value = capability % 10; break;
  case 81: case 97: *value = most_shared_bytes; break;
  default: *value = 32;
  }
  return 0;
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
  *value = attribute == 0 ? 1024 : attribute == 4 ? 32 : 0;  // the most threads; the registers
  return 0;
}

// Every address counts as one on the device.
int cuPointerGetAttribute(void *value, int attribute, uint64_t pointer) {
  memcpy(value, &pointer, sizeof pointer);
  return 0;
}

int cuGetErrorString(int code, const char **text) {
  *text = "the launch needs more than the device has";
  return 0;
}

int cuModuleLoadData(void **module, const void *image) { return new_handle(module); }
int cuModuleLoad(void **module, const char *path) { return new_handle(module); }
int cuModuleGetFunction(void **function, void *module, const char *name) { return new_handle(function); }
int cuCtxGetCurrent(void **context) { *context = &handles; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
