/* For tests that open GPUs with no driver, and wrap this call: GPU i's UUID ends in i + 1. */
#include <cuda_runtime_api.h>

/* In CUDA 12 the name is a macro for one that ends in _v2. */
#define PASTE(prefix, name) prefix##name
#define WRAPPER(name) PASTE(__wrap_, name)

__typeof__(cudaGetDeviceProperties) WRAPPER(cudaGetDeviceProperties);
cudaError_t WRAPPER(cudaGetDeviceProperties)(struct cudaDeviceProp *properties, int index)
{
    *properties = (struct cudaDeviceProp){ .uuid.bytes[15] = (char)(index + 1) };
    return cudaSuccess;
}
