// Marks for code that is compiled twice: once as C++ for the CPU, once by nvcc for the GPU.
#pragma once

// LODFLOW_HOST_DEVICE  a function that kernels and host code may both call
// LODFLOW_DEVICE       a function that only kernels call
// LODFLOW_LAMBDA       opens a kernel's lambda, which captures by value
// LODFLOW_TARGET       an inline namespace that keeps the two builds of one name apart
#ifdef __CUDACC__
#define LODFLOW_HOST_DEVICE __host__ __device__
#define LODFLOW_DEVICE __device__
#define LODFLOW_LAMBDA [=] __device__
#define LODFLOW_TARGET for_cuda
#else
#define LODFLOW_HOST_DEVICE
#define LODFLOW_DEVICE
#define LODFLOW_LAMBDA [=]
#define LODFLOW_TARGET for_cpu
#endif
