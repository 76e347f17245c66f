// The autograd's CUDA device, compiled against the stand-ins.
#include "autograd/cuda_device.cu"
