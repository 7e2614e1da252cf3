# Pooling's bulk copy must not compile to a system call on architecture 12.0.
execute_process(COMMAND ${NVCC} -std=c++20 -cubin -arch=sm_120 -I${ROOT}/src -I${ROOT}/include
                        ${ROOT}/src/max_pool2d/cuda/sliding/tiles.cu -o tiles.cubin
                COMMAND_ERROR_IS_FATAL ANY)
file(STRINGS tiles.cubin kernels REGEX "tile_maxima")
file(STRINGS tiles.cubin calls REGEX "__cuda_syscall")
if(calls OR NOT kernels)
  message(FATAL_ERROR "Expected kernels and no system calls, but found: ${calls}")
endif()
