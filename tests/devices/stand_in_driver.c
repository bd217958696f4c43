// Plays NVIDIA's driver and runtime under llama.cpp's real CUDA back end, to make cards fail on demand.
// It keeps account of memory and runs no kernel, so every result is meaningless.
// STAND_IN_CARDS lists cards of 8 GiB, each as its free MiB or as "busy". Functions left out here do nothing.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define HEADER 4096
#define TOTAL (8ULL << 30)

typedef struct {
    size_t size;
    int card;  // -1 for the host
} Block;

static int count, busy[8];
static size_t available[8];
static pid_t owner;
static _Thread_local int current;
static _Thread_local cudaError_t last_error;

int contexts;  // a bit for each card that has been started
cudaError_t fault;  // what waiting for a card returns
int blas_fault;  // what starting cuBLAS returns
CUresult access_fault;  // what opening new scratch memory to a card returns

void fill_card(int card) { available[card] = 0; }

static cudaError_t start(int card) {
    if (getpid() != owner) return last_error = cudaErrorInitializationError;
    if (busy[card]) return last_error = cudaErrorDevicesUnavailable;
    contexts |= 1 << card;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* found) {
    char* cards = strdup(getenv("STAND_IN_CARDS"));
    for (char* card = strtok(cards, ","); card; card = strtok(NULL, ","), ++count) {
        busy[count] = strcmp(card, "busy") == 0;
        available[count] = (size_t)atoi(card) << 20;
    }
    free(cards);
    owner = getpid();
    *found = count;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int card) {
    *properties = (struct cudaDeviceProp){
        .name = "Stand-in", .major = 9, .totalGlobalMem = TOTAL, .warpSize = 32, .multiProcessorCount = 64,
        .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 227 << 10, .pciBusID = card};
    return getpid() == owner ? cudaSuccess : cudaErrorInitializationError;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int card) { return snprintf(id, size, "%d", card) < 0; }
cudaError_t cudaGetDevice(int* card) { return *card = current, cudaSuccess; }
cudaError_t cudaSetDevice(int card) { return start(card) ? last_error : (current = card, cudaSuccess); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return fault; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    const cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total) {
    return start(current) ? last_error : (*free_bytes = available[current], *total = TOTAL, cudaSuccess);
}

static void* reserve(size_t size) {
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static cudaError_t allocate(void** pointer, size_t size, int card) {
    if (start(current)) return last_error;
    if (card >= 0 && size > available[card]) return last_error = cudaErrorMemoryAllocation;
    if (card >= 0) available[card] -= size;
    Block* block = reserve(HEADER + size);
    *block = (Block){size, card};
    *pointer = (char*)block + HEADER;
    return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
    if (!pointer) return cudaSuccess;
    Block* block = (Block*)((char*)pointer - HEADER);
    if (block->card >= 0) available[block->card] += block->size;
    return munmap(block, HEADER + block->size) != 0;
}

cudaError_t cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, current); }
cudaError_t cudaMallocHost(void** pointer, size_t size) { return allocate(pointer, size, -1); }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) { return allocate(pointer, size, -1); }
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaHostGetDevicePointer(void** mapped, void* host, unsigned flags) { return *mapped = host, cudaSuccess; }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return memmove(to, from, size), cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel, int size,
                                                                   size_t shared, unsigned flags) {
    return *blocks = 1, cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
    return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

// A recorded graph takes memory too, and so does cuBLAS.
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long flags) {
    return available[current] ? cudaSuccess : (last_error = cudaErrorMemoryAllocation);
}

int cublasCreate_v2(void** handle) { return blas_fault; }

// The pool of scratch memory grows through these.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice card) { return *value = 1, 0; }

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags flags) {
    return *size = 2 << 20, CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment, CUdeviceptr wish,
                             unsigned long long flags) {
    return *address = (CUdeviceptr)reserve(size), CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long flags) {
    if (size > available[properties->location.id]) return CUDA_ERROR_OUT_OF_MEMORY;
    available[properties->location.id] -= size;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* cards, size_t count) {
    return access_fault;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) { return size ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

// After that fault a piece of the range is still mapped.
CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    return access_fault ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
    return *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "invalid argument", CUDA_SUCCESS;
}
