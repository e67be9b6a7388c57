// The CUDA runtime, driver and NVML calls that torch makes. Device memory is host memory, and a stream is a thread.
#include <cuda.h>
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "pretend.h"

using pretend::Work;
using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

struct CUgraph_st {
  std::vector<Work> nodes;
  std::vector<std::shared_ptr<void>> kept;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUuserObject_st {
  std::shared_ptr<void> object;
};
struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  cudaStream_t origin;
  std::unique_ptr<CUgraph_st> graph;
  std::set<cudaStream_t> streams;
  bool spoilt = false;
};
struct CUstream_st {
  int device, priority;
  std::deque<Work> queue;
  uint64_t queued = 0, finished = 0;
  std::shared_ptr<Capture> capture;
  std::set<size_t> after;  // the captured nodes that this stream is ordered behind
};
struct CUevent_st {
  cudaStream_t stream = nullptr;
  uint64_t ticket = 0;
  std::shared_ptr<Clock::time_point> time;  // only if the event is for timing
  bool captured = false;
  std::weak_ptr<Capture> capture;
  std::set<size_t> after;
};

namespace {

constexpr size_t CONTEXT_BYTES = 512 << 20;
constexpr int DRIVER_VERSION = 13020, CLOCK_KHZ = 1980000;

struct Device {
  int physical;
  cudaStream_t legacy;
  int ledger = -1;  // open once the device has a context
  size_t used = 0;
};
struct Block {
  size_t bytes;
  int device;
};  // pinned host memory has device -1

// Never destroyed: stream threads outlive main().
struct State {
  std::mutex mutex;
  std::condition_variable changed;
  bool started = false, forked = false;
  std::vector<Device> devices;
  std::vector<cudaStream_t> streams;
  std::map<const char*, Block> blocks;
  std::map<const void*, const char*> kernels;
  std::set<std::shared_ptr<Capture>> captures;
  unsigned long long capture_ids = 0;
}& state = *new State;

thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local cudaStream_t launch_stream;

cudaError_t fail(cudaError_t error) { return last_error = error; }
int gpus() { return pretend::setting("PRETEND_GPUS", GPUS); }
size_t total_bytes() { return size_t(pretend::setting("PRETEND_GPU_MIB", 8192)) << 20; }
long serial() { return pretend::setting("PRETEND_SERIAL", 0); }

std::string uuid(int physical) {
  char text[64];
  snprintf(text, sizeof text, "GPU-%08x-0000-4000-8000-%012lx", 0xfa4e0000 + physical, serial());
  return text;
}

cudaStream_t new_stream(int device, int priority) {
  return state.streams.emplace_back(new CUstream_st{device, priority});
}

// CUDA_VISIBLE_DEVICES is read once, and its first bad entry ends the list.
cudaError_t start() {
  if (state.forked) return cudaErrorInitializationError;
  if (!std::exchange(state.started, true)) {
    pthread_atfork(nullptr, nullptr, [] { state.forked = true; });
    auto add = [](int physical) { state.devices.push_back({physical, new_stream(state.devices.size(), 0)}); };
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    for (int i = 0; !visible && i < gpus(); i++) add(i);
    std::istringstream words(visible ? visible : "");
    for (std::string word; getline(words, word, ',');) {
      int i = 0;
      while (i < gpus() && word != std::to_string(i) && !(word.size() > 4 && uuid(i).rfind(word, 0) == 0)) i++;
      if (i == gpus()) break;
      add(i);
    }
  }
  return state.devices.empty() ? cudaErrorNoDevice : cudaSuccess;
}

// A process's memory on a GPU is written in a file that it keeps locked, so that others can add it up.
void account(int device, ptrdiff_t bytes) {
  Device& d = state.devices[device];
  if (d.ledger < 0) {
    std::string path = pretend::ledgers() + "/" + std::to_string(d.physical) + "-" + std::to_string(getpid());
    d.ledger = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    flock(d.ledger, LOCK_EX);
    bytes += CONTEXT_BYTES;
    std::this_thread::sleep_for(std::chrono::milliseconds(pretend::setting("PRETEND_CONTEXT_MS", 0)));
  }
  char text[24];
  if (bytes) (void)!pwrite(d.ledger, text, snprintf(text, sizeof text, "%20zu\n", d.used += bytes), 0);
}

size_t free_bytes(int device) {
  int physical = state.devices[device].physical;
  size_t held_mib = 0;
  std::ifstream(pretend::ledgers() + "/held-" + std::to_string(physical)) >> held_mib;
  size_t used = held_mib << 20;
  DIR* folder = opendir(pretend::ledgers().c_str());
  while (dirent* entry = readdir(folder)) {
    if (!isdigit(entry->d_name[0]) || atoi(entry->d_name) != physical) continue;
    int file = openat(dirfd(folder), entry->d_name, O_RDONLY | O_CLOEXEC);
    char text[24] = {};
    if (read(file, text, 21) > 0) {
      if (flock(file, LOCK_SH | LOCK_NB))
        used += strtoull(text, nullptr, 10);
      else
        unlinkat(dirfd(folder), entry->d_name, 0);
    }
    close(file);
  }
  closedir(folder);
  return total_bytes() - std::min(used, total_bytes());
}

// A communicator on the fragile GPU keeps a file locked and removes it at its end, so an unlocked one is a wreck.
bool wrecked(int device) {
  if (state.devices[device].physical != pretend::setting("PRETEND_FRAGILE_GPU", -1)) return false;
  bool found = false;
  for (auto& entry : std::filesystem::directory_iterator(pretend::ledgers())) {
    if (!entry.path().filename().string().starts_with("comm-")) continue;
    int file = open(entry.path().c_str(), O_RDONLY | O_CLOEXEC);
    found |= !flock(file, LOCK_SH | LOCK_NB);
    close(file);
  }
  return found;
}

cudaError_t make_context(int device) {
  if (state.devices[device].ledger < 0 && wrecked(device)) return fail(cudaErrorDevicesUnavailable);
  account(device, 0);
  return cudaSuccess;
}

cudaStream_t resolve(cudaStream_t stream) { return uintptr_t(stream) <= 2 ? state.devices[current].legacy : stream; }

void serve(cudaStream_t stream) {
  pthread_setname_np(pthread_self(), "pretend-stream");
  for (Lock lock(state.mutex);; stream->finished++, state.changed.notify_all()) {
    state.changed.wait(lock, [&] { return !stream->queue.empty(); });
    Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    std::exchange(work, nullptr)();
    lock.lock();
  }
}

void push(cudaStream_t stream, Work work) {
  if (stream->capture) {
    stream->after.insert(stream->capture->graph->nodes.size());
    return stream->capture->graph->nodes.push_back(std::move(work));
  }
  if (!stream->queued++) std::thread(serve, stream).detach();
  stream->queue.push_back(std::move(work));
  state.changed.notify_all();
}

void await(Lock& lock, cudaStream_t stream, uint64_t ticket) {
  state.changed.wait(lock, [&] { return stream->finished >= ticket; });
}

void drain(Lock& lock, int device) {
  for (cudaStream_t stream : std::vector(state.streams))
    if (stream->device == device) await(lock, stream, stream->queued);
}

// The rules of cudaThreadExchangeStreamCaptureMode: whether a capture forbids this thread a call that may synchronise.
bool forbidden() {
  for (auto& capture : state.captures) {
    bool mine = capture->thread == std::this_thread::get_id();
    bool global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    bool strict = capture->mode != cudaStreamCaptureModeRelaxed && thread_mode != cudaStreamCaptureModeRelaxed;
    if (global || (mine && strict)) return capture->spoilt = true;
  }
  return false;
}

const Block* block_of(const void* pointer) {
  auto found = state.blocks.upper_bound(static_cast<const char*>(pointer));
  if (found == state.blocks.begin()) return nullptr;
  --found;
  return pointer < found->first + found->second.bytes ? &found->second : nullptr;
}

cudaError_t allocate(void** pointer, size_t bytes, int device) {
  *pointer = nullptr;
  if (!bytes) return cudaSuccess;
  if (device >= 0 && bytes > free_bytes(device)) return fail(cudaErrorMemoryAllocation);
  *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  state.blocks[static_cast<char*>(*pointer)] = {bytes, device};
  if (device >= 0) account(device, bytes);
  return cudaSuccess;
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

#define STARTED                           \
  if (state.forked) return fail(start()); \
  Lock lock(state.mutex);                 \
  if (cudaError_t error = start()) return fail(error)
#define WITH_CONTEXT \
  STARTED;           \
  if (cudaError_t error = make_context(current)) return error
#define ON(stream) \
  WITH_CONTEXT;    \
  stream = resolve(stream)
#define MAY_SYNCHRONISE \
  if (forbidden()) return fail(cudaErrorStreamCaptureUnsupported)
#define NOT_CAPTURING(stream) \
  if (stream->capture) return stream->capture->spoilt = true, fail(cudaErrorStreamCaptureUnsupported)
#define NOT_CAPTURED(event)                                         \
  if (auto capture = event->capture.lock()) capture->spoilt = true; \
  if (event->captured) return fail(cudaErrorCapturedEvent)
#define EXISTS(device) \
  if (size_t(device) >= state.devices.size()) return fail(cudaErrorInvalidDevice)

long pretend::setting(const char* variable, long otherwise) {
  return getenv(variable) ? atol(getenv(variable)) : otherwise;
}
std::string pretend::ledgers() { return getenv("PRETEND_LEDGERS") ?: LEDGERS; }
int pretend::physical(int device) { return state.devices.at(device).physical; }
void pretend::enqueue(cudaStream_t stream, Work work) {
  Lock lock(state.mutex);
  push(resolve(stream), std::move(work));
}
bool pretend::capturing(cudaStream_t stream) {
  Lock lock(state.mutex);
  return bool(resolve(stream)->capture);
}
bool pretend::idle(cudaStream_t stream) {
  Lock lock(state.mutex);
  stream = resolve(stream);
  return !stream->capture && stream->finished == stream->queued;
}

extern "C" {

// Errors and versions

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) {
  *version = DRIVER_VERSION;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  STARTED;
  *count = state.devices.size();
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  STARTED;
  *device = current;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  STARTED;
  EXISTS(device);
  return make_context(current = device);
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  *can = device != peer;
  return cudaSuccess;
}
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  *least = 0, *most = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  WITH_CONTEXT;
  for (auto& capture : state.captures) NOT_CAPTURING(capture->origin);
  drain(lock, current);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  STARTED;
  EXISTS(device);
  *p = {};
  strcpy(p->name, "NVIDIA H200 (pretend)");
  int physical = state.devices[device].physical;
  const unsigned char id[16] = {0xfa, 0x4e, 0, uint8_t(physical), 0, 0, 0x40, 0, 0x80};
  memcpy(p->uuid.bytes, id, sizeof id);
  for (int i = 0; i < 6; i++) p->uuid.bytes[15 - i] = serial() >> 8 * i;
  p->totalGlobalMem = total_bytes(), p->pciBusID = pretend::bus(physical), p->major = 9;
  p->multiProcessorCount = 2, p->warpSize = 32, p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048;
  p->sharedMemPerBlock = 48 << 10, p->unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr what, int) {
  *value = what == cudaDevAttrComputeCapabilityMajor ? 9 : what == cudaDevAttrClockRate ? CLOCK_KHZ : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  STARTED;
  EXISTS(device);
  snprintf(text, size, "0000:%02X:00.0", pretend::bus(state.devices[device].physical));
  return cudaSuccess;
}

// Memory

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  WITH_CONTEXT;
  MAY_SYNCHRONISE;
  return allocate(pointer, bytes, current);
}
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  WITH_CONTEXT;
  MAY_SYNCHRONISE;
  return allocate(pointer, bytes, -1);
}
cudaError_t cudaMallocHost(void** pointer, size_t bytes) { return cudaHostAlloc(pointer, bytes, 0); }
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  WITH_CONTEXT;
  *free = free_bytes(current), *total = total_bytes();
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  WITH_CONTEXT;
  if (!pointer) return cudaSuccess;
  MAY_SYNCHRONISE;
  auto found = state.blocks.extract(static_cast<char*>(pointer));
  if (!found) return fail(cudaErrorInvalidValue);
  auto [bytes, device] = found.mapped();
  drain(lock, device < 0 ? current : device);  // so it hangs behind a stuck collective
  munmap(pointer, bytes);
  if (device >= 0) account(device, -bytes);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  STARTED;
  const Block* block = block_of(pointer);
  *found = {};
  found->type = !block ? cudaMemoryTypeUnregistered : block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  found->device = block ? std::max(block->device, 0) : -2;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  ON(stream);
  push(stream, [=] { memmove(to, from, bytes); });
  if (block_of(to) && block_of(from)) return cudaSuccess;
  NOT_CAPTURING(stream);
  await(lock, stream, stream->queued);  // pageable memory
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  ON(stream);
  push(stream, [=] { memset(to, value, bytes); });
  return cudaSuccess;
}

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* made, unsigned, int priority) {
  WITH_CONTEXT;
  *made = new_stream(current, priority);
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* made, unsigned flags) {
  return cudaStreamCreateWithPriority(made, flags, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* made) { return cudaStreamCreateWithFlags(made, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  ON(stream);
  *priority = stream->priority;
  return cudaSuccess;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t call, void* data) {
  ON(stream);
  push(stream, [=] { call(data); });
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  ON(stream);
  NOT_CAPTURING(stream);
  return stream->finished == stream->queued ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ON(stream);
  NOT_CAPTURING(stream);
  MAY_SYNCHRONISE;
  await(lock, stream, stream->queued);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* made, unsigned flags) {
  WITH_CONTEXT;
  *made = new CUevent_st;
  if (!(flags & cudaEventDisableTiming)) (*made)->time = std::make_shared<Clock::time_point>();
  return cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* made) { return cudaEventCreateWithFlags(made, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  STARTED;
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  ON(stream);
  if (event->time && !stream->capture) push(stream, [time = event->time] { *time = Clock::now(); });
  *event = {stream, stream->queued, event->time, bool(stream->capture), stream->capture, stream->after};
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  STARTED;
  NOT_CAPTURED(event);
  MAY_SYNCHRONISE;
  return !event->stream || event->stream->finished >= event->ticket ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  STARTED;
  NOT_CAPTURED(event);
  MAY_SYNCHRONISE;
  if (event->stream) await(lock, event->stream, event->ticket);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) {
  if (!from->time || !to->time || !from->stream || !to->stream) return fail(cudaErrorInvalidResourceHandle);
  if (cudaEventQuery(from) || cudaEventQuery(to)) return cudaErrorNotReady;
  *ms = std::chrono::duration<float, std::milli>(*to->time - *from->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  ON(stream);
  if (auto capture = event->capture.lock()) {
    capture->streams.insert(stream);
    stream->capture = capture;
    stream->after.insert(event->after.begin(), event->after.end());
  } else if (event->captured) {
    return fail(cudaErrorCapturedEvent);
  } else if (event->stream && stream->capture) {
    return stream->capture->spoilt = true, fail(cudaErrorStreamCaptureIsolation);
  } else if (event->stream && event->stream != stream && event->stream->finished < event->ticket) {
    push(stream, [other = event->stream, ticket = event->ticket] {
      Lock lock(state.mutex);
      await(lock, other, ticket);
    });
  }
  return cudaSuccess;
}

// Graphs. A replay runs the nodes one by one, in the order of their capture.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  ON(stream);
  if (stream->capture || stream == resolve(nullptr)) return fail(cudaErrorStreamCaptureUnsupported);
  stream->capture.reset(new Capture{
      ++state.capture_ids, mode, std::this_thread::get_id(), stream, std::make_unique<CUgraph_st>(), {stream}});
  state.captures.insert(stream->capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  std::shared_ptr<Capture> capture;  // its nodes are released after the lock
  ON(stream);
  *graph = nullptr;
  if (!(capture = stream->capture) || capture->origin != stream) return fail(cudaErrorStreamCaptureUnmatched);
  bool joined = stream->after.size() == capture->graph->nodes.size();
  for (cudaStream_t each : capture->streams) each->capture.reset(), each->after.clear();
  state.captures.erase(capture);
  if (capture->spoilt || !joined)
    return fail(capture->spoilt ? cudaErrorStreamCaptureInvalidated : cudaErrorStreamCaptureUnjoined);
  *graph = capture->graph.release();
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
  ON(stream);
  auto& capture = stream->capture;
  *status = !capture          ? cudaStreamCaptureStatusNone
            : capture->spoilt ? cudaStreamCaptureStatusInvalidated
                              : cudaStreamCaptureStatusActive;
  if (id && capture) *id = capture->id;
  if (graph) *graph = capture ? capture->graph.get() : nullptr;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->nodes.size();
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long) {
  *made = new CUgraphExec_st{*graph};
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiate(made, graph, flags);
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete graph;
  return cudaSuccess;
}

// Only a count of one is pretended. The destructor runs on a thread of its own, as under CUDA.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* made, void* data, cudaHostFn_t destroy, unsigned, unsigned) {
  *made = new CUuserObject_st{{data, [destroy](void* data) { std::thread(destroy, data).detach(); }}};
  return cudaSuccess;
}
cudaError_t cudaUserObjectRelease(cudaUserObject_t user, unsigned) {
  delete user;
  return cudaSuccess;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t user, unsigned count, unsigned flags) {
  graph->kept.push_back(user->object);
  return flags & cudaGraphUserObjectMove ? cudaUserObjectRelease(user, count) : cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  ON(stream);
  for (const Work& node : graph->nodes) push(stream, node);
  return cudaSuccess;
}

// Kernels. Only that of torch.cuda._sleep runs; kernels.cpp keeps the others from being launched.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) { state.kernels[stub] = name; }
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  launch_stream = stream;
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = launch_stream;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  ON(stream);
  const char* name = state.kernels.count(stub) ? state.kernels[stub] : "?";
  if (!strstr(name, "spin_kernel")) {
    fprintf(stderr, "pretend GPU: cannot run the kernel %.200s\n", name);
    return fail(cudaErrorNoKernelImageForDevice);
  }
  push(stream, [cycles = *static_cast<int64_t*>(arguments[0])] { usleep(cycles * 1000 / CLOCK_KHZ); });
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared,
                               cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared, stream);
}

// The driver

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  Lock lock(state.mutex);
  if (start() || size_t(device) >= state.devices.size()) return CUDA_ERROR_NOT_INITIALIZED;
  *flags = 0, *active = state.devices[device].ledger >= 0;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&state);
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 0;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetP2PAttribute(int* value, CUdevice_P2PAttribute, CUdevice, CUdevice) {
  *value = 0;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetPCIBusId(char* text, int size, CUdevice device) {
  return cudaDeviceGetPCIBusId(text, size, device) ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "operation not supported";
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** found, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *found = dlsym(RTLD_DEFAULT, name) ?: reinterpret_cast<void*>(unsupported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// NVML, through which torch counts GPUs without starting CUDA. A handle is the index plus one.

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(int* count) {
  *count = gpus();
  return 0;
}
int nvmlDeviceGetHandleByIndex_v2(int index, intptr_t* handle) {
  *handle = index + 1;
  return 0;
}
int nvmlDeviceGetUUID(intptr_t handle, char* text, unsigned size) {
  snprintf(text, size, "%s", uuid(handle - 1).c_str());
  return 0;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, intptr_t* handle) {
  *handle = strtol(strchr(id, ':') + 1, nullptr, 16) - pretend::bus(0) + 1;
  return 0;
}
int nvmlDeviceGetComputeRunningProcesses(intptr_t, unsigned* count, void*) {
  *count = 0;
  return 0;
}
int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = DRIVER_VERSION;
  return 0;
}
int nvmlDeviceGetNvLinkRemoteDeviceType() { return 3; }  // not supported
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 3; }
int nvmlDeviceGetGpuFabricInfoV() { return 3; }
}
