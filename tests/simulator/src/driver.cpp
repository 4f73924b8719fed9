// Stands in for libcuda.so.1. Device memory is host memory, a module is PTX text, and a launch runs at once.
#include <cuda.h>

#include <mutex>
#include <sstream>

#include "machine.h"

namespace {

struct Registered {
  uint64_t end, serial, launch;
};

int shared_limit = 227 * 1024;
std::mt19937 random_source;
std::map<uint64_t, Registered> registered;
uint64_t serial = 0, launches = 0;
std::string error, journal;
std::map<const Kernel*, const char*> module_texts;
std::mutex one_at_a_time;  // Triton launches without the GIL

template <class F>
CUresult guarded(F f) {
  const std::lock_guard lock(one_at_a_time);
  try {
    return f(), CUDA_SUCCESS;
  } catch (const std::exception& fault) {
    return error = fault.what(), CUDA_ERROR_LAUNCH_FAILED;
  }
}

void require(bool condition, const char* message) {
  if (!condition) throw Fault(message);
}

// A launch may touch the tensors that some word of its arguments points into.
std::vector<Extent> tensors_of(const Kernel& kernel) {
  std::vector<Extent> found;
  for (int offset = 0; offset + 8 <= kernel.argument_bytes; offset += 8) {
    uint64_t word, newest = 0;
    memcpy(&word, kernel.arguments + offset, 8);
    Extent extent{};
    for (auto [start, tensor] : registered)
      if (start <= word && word < tensor.end && tensor.serial > newest)
        newest = start == word ? ~0ull : tensor.serial, extent = {start, tensor.end};
    if (const auto exact = registered.find(word); exact != registered.end()) extent = {word, exact->second.end};
    if (extent.end) found.push_back(extent);
  }
  return found;
}

// One line of JSON.
void record(const Launch& launch) {
  Counters count = launch.count;
  std::map<std::string, uint64_t> lines;
  for (Instruction& in : launch.kernel.code) {
    if (in.runs && !in.free) lines[in.source] += in.runs, count.instructions += in.runs;
    in.runs = 0;
  }
  std::ostringstream out;
  out << "{\"kernel\": \"" << launch.kernel.name
      << "\", \"blocks\": " << uint64_t(launch.grid[0]) * launch.grid[1] * launch.grid[2]
      << ", \"module\": " << reinterpret_cast<uint64_t>(module_texts[&launch.kernel])
      << ", \"threads\": " << launch.threads[0] << ", \"shared_bytes\": " << launch.dynamic_shared;
#define FIELD(name) << ", \"" #name "\": " << count.name
  out FIELD(instructions) FIELD(tensor_flops) FIELD(special_functions) FIELD(barriers) FIELD(bytes_read)
          FIELD(bytes_written) FIELD(bytes_touched) FIELD(atomics) FIELD(shared_passes) FIELD(shared_conflicts)
      << ", \"lines\": {";
  for (const char* comma = ""; auto& [line, runs] : lines)
    out << std::exchange(comma, ", ") << '"' << line << "\": " << runs;
  if (journal.size() > 1 << 26) journal.clear();  // nobody is reading it
  journal += out.str() + "}}\n";
}

}  // namespace

extern "C" {

void simulator_configure(int shared_bytes, unsigned seed) { shared_limit = shared_bytes, random_source.seed(seed); }

void simulator_register(uint64_t start, uint64_t bytes) {
  const std::lock_guard lock(one_at_a_time);
  Registered& tensor = registered[start];
  const uint64_t other_view = tensor.launch == launches ? tensor.end : 0;
  tensor = {std::max(start + bytes, other_view), ++serial, launches};
  if (registered.size() > 4096) std::erase_if(registered, [](auto& old) { return old.second.serial + 2048 < serial; });
}

const char* simulator_take_launches() {
  static std::string taken;
  return (taken = std::exchange(journal, "")).c_str();
}

CUresult cuModuleLoadData(CUmodule* module, const void* ptx) {
  *module = reinterpret_cast<CUmodule>(new std::string(static_cast<const char*>(ptx)));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return guarded([&] {
    const std::string& ptx = *reinterpret_cast<std::string*>(module);
    Kernel* kernel = parse(ptx, name).release();
    module_texts[kernel] = ptx.c_str(), *function = reinterpret_cast<CUfunction>(kernel);
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  const Kernel& kernel = *reinterpret_cast<Kernel*>(function);
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : which == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES   ? kernel.static_shared
                                                            : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  return guarded([&] {
    require(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "the simulator lacks this attribute");
    Kernel& kernel = *reinterpret_cast<Kernel*>(function);
    require(kernel.static_shared + value <= shared_limit, "the GPU has less shared memory");
    kernel.most_dynamic_shared = value;
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  Kernel& kernel = *reinterpret_cast<Kernel*>(function);
  const CUresult status = guarded([&] {
    for (size_t i = 0; i < kernel.parameters.size(); ++i)
      memcpy(kernel.arguments + kernel.parameters[i].offset, arguments[i], kernel.parameters[i].bytes);
    Launch launch{kernel,
                  {config->gridDimX, config->gridDimY, config->gridDimZ},
                  {config->blockDimX, config->blockDimY, config->blockDimZ},
                  int(config->sharedMemBytes),
                  tensors_of(kernel),
                  random_source};
    const int threads = config->blockDimX * config->blockDimY * config->blockDimZ;
    require(config->gridDimX - 1 < 0x7fffffff && config->gridDimY - 1 < 65535 && config->gridDimZ - 1 < 65535,
            "the grid is empty or too large");
    require(threads <= kernel.most_threads && (!kernel.required_threads || threads == kernel.required_threads),
            "the block's size is wrong");
    require(launch.dynamic_shared <= kernel.most_dynamic_shared, "more shared memory than the kernel has opted in to");
    ++launches, run(launch), record(launch);
  });
  if (status) error = kernel.name + ": " + error;
  return status;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  return guarded([&] {
    static const int element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
    require(type < 10 && !interleave && !fill && swizzle <= 3, "the simulator lacks this kind of tensor map");
    TensorMap map{.data = reinterpret_cast<uint64_t>(data),
                  .rank = int(rank),
                  .element_bytes = element_bytes[type],
                  .span = 16 << swizzle,
                  .is_float = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32};
    require(reinterpret_cast<uint64_t>(out) % 64 == 0 && map.data % 16 == 0 && rank - 1 < 5,
            "a tensor map's address or rank is wrong");
    for (unsigned axis = 0; axis < rank; ++axis) {
      map.sizes[axis] = sizes[axis], map.box[axis] = box[axis], map.strides[axis] = axis ? strides[axis - 1] : 0;
      require(sizes[axis] - 1 < 1ull << 32 && box[axis] - 1 < 256 && steps[axis] == 1,
              "a tensor map's size or box is out of range");
      require(map.strides[axis] % 16 == 0 && map.strides[axis] < 1ull << 40, "a tensor map's stride is out of range");
    }
    require(box[0] * map.element_bytes % 16 == 0 && (!swizzle || int(box[0] * map.element_bytes) <= map.span),
            "a box's rows do not fit");
    memset(out, 0, sizeof *out), memcpy(out, &map, sizeof map);
  });
}

CUresult cuGetErrorString(CUresult, const char** text) { return *text = error.c_str(), CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { return *value = shared_limit, CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = 13000, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = reinterpret_cast<CUcontext>(1), CUDA_SUCCESS; }
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  return *static_cast<CUdeviceptr*>(value) = pointer, CUDA_SUCCESS;
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

}  // extern "C"
