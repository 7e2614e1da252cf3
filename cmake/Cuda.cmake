# Enables CUDA if it is wanted and nvcc is there, with or without a GPU. Sets WARPGATHER_HAS_CUDA.
include(${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake)
set(WARPGATHER_HAS_CUDA OFF)
if(NOT WARPGATHER_CUDA)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin NO_CACHE)
  if(nvcc)
    set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "The CUDA compiler")
  elseif(WARPGATHER_CUDA STREQUAL "AUTO")
    message(WARNING "nvcc was not found, so warpgather is built for the CPU only")
    return()
  else()
    message(FATAL_ERROR "WARPGATHER_CUDA is on, but nvcc was not found: set CUDACXX to it")
  endif()
endif()

set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1)
  message(FATAL_ERROR
    "warpgather needs CUDA 12.1 or later, but ${CMAKE_CUDA_COMPILER} is "
    "${CMAKE_CUDA_COMPILER_VERSION}. Set CUDACXX to a newer nvcc, or WARPGATHER_CUDA=OFF.")
endif()

# For C++ files that call the runtime, which CMake links by itself wherever there is CUDA code.
# find_package(CUDAToolkit) is avoided: it can find the runtime of another toolkit than nvcc's.
add_library(warpgather_cuda_headers INTERFACE)
target_include_directories(warpgather_cuda_headers SYSTEM INTERFACE
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# CMake does not link it for an enclosing project that has not enabled CUDA.
if(NOT PROJECT_IS_TOP_LEVEL)
  find_library(warpgather_cudart cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES}
               ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES} NO_DEFAULT_PATH NO_CACHE REQUIRED)
  target_link_libraries(warpgather_cuda_headers INTERFACE ${warpgather_cudart} rt pthread dl)
endif()
string(REGEX MATCH "^[0-9]+\\.[0-9]+" WARPGATHER_CUDA_RELEASE ${CMAKE_CUDA_COMPILER_VERSION})

if(NOT DEFINED TORCH_CUDA_ARCH_LIST)
  set(TORCH_CUDA_ARCH_LIST "$ENV{TORCH_CUDA_ARCH_LIST}")
endif()
warpgather_cuda_architectures("${TORCH_CUDA_ARCH_LIST}" ${CMAKE_CUDA_COMPILER_VERSION}
                              CMAKE_CUDA_ARCHITECTURES WARPGATHER_CUDA_DESCRIPTION)
message(STATUS "warpgather: CUDA architectures ${WARPGATHER_CUDA_DESCRIPTION}")
if(SKBUILD)
  # A wheel packs plain PTX a quarter smaller than PTX that nvcc has compressed. nvcc's stronger
  # modes would need driver 550.
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--no-compress>")
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(WARPGATHER_HAS_CUDA ON)
