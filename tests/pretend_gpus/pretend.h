// What the pretend driver offers to the pretend NCCL and to the redirected aten kernels, beyond CUDA's own API.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>
#include <string>

namespace pretend {

using Work = std::function<void()>;

// Runs `work` on the stream's thread after all that came before it, or records it if the stream is capturing.
void enqueue(cudaStream_t stream, Work work);
bool idle(cudaStream_t stream);
bool capturing(cudaStream_t stream);

// A visible device's index in nvidia-smi, and its place on the bus.
int physical(int device);
inline int bus(int physical) { return 0x10 + physical; }

// The folder through which the processes on these GPUs know of each other.
std::string ledgers();
long setting(const char* variable, long otherwise);

}  // namespace pretend
