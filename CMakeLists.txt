cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(warpgather VERSION ${version} LANGUAGES CXX)
include(GNUInstallDirs)

set(WARPGATHER_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO if nvcc is found")
set(WARPGATHER_ONNXRUNTIME OFF CACHE STRING "Build the ONNX Runtime library: ON, OFF or AUTO")
option(WARPGATHER_TORCH "Build the PyTorch binding" OFF)
option(WARPGATHER_INSTALL "Install the C and C++ libraries" ${PROJECT_IS_TOP_LEVEL})
option(WARPGATHER_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(WARPGATHER_SANITIZE "Build host code with AddressSanitizer and UBSan" OFF)
option(WARPGATHER_FUZZ "Build the fuzzer of the C interface, which needs Clang" OFF)
option(WARPGATHER_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${WARPGATHER_WERROR})

add_library(warpgather_options INTERFACE)
target_include_directories(warpgather_options INTERFACE src include)
target_compile_options(warpgather_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
# An enclosing project may have no build type, which would leave the kernels unoptimised.
target_compile_options(warpgather_options INTERFACE "$<$<CONFIG:>:-O3>")
set(WARPGATHER_PUBLIC_HEADERS $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                              $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
if(WARPGATHER_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-g1;-O1>")
  add_link_options(${sanitizers})
endif()
if(WARPGATHER_FUZZ)
  # Instrumented loops do not vectorise, which is not worth a warning each.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=fuzzer-no-link;-Wno-pass-failed>")
endif()

# The public functions, which each library has for its own context.
set(entries src/sampling/attention/entry.cpp src/sampling/geometric_kernel_attn/entry.cpp
            src/sampling/dcn/entry.cpp src/sampling/aggregation/entry.cpp src/lsh/entry.cpp
            src/max_pool2d/entry.cpp)

add_library(warpgather STATIC
  ${entries}
  src/core/check.cpp
  src/core/geometry.cpp
  src/cpu/isa.cpp
  src/cpu/schedule.cpp
  src/sampling/attention/problem.cpp
  src/sampling/attention/cpu/engine.cpp
  src/sampling/geometric_kernel_attn/problem.cpp
  src/sampling/dcn/problem.cpp
  src/sampling/aggregation/problem.cpp
  src/sampling/aggregation/cpu/engine.cpp
  src/glue/cpu/anchor_softmax.cpp
  src/glue/cpu/map_copy.cpp
  src/glue/cpu/masked_rows.cpp
  src/max_pool2d/problem.cpp
  src/max_pool2d/cpu/engine.cpp
  src/lsh/problem.cpp
  src/lsh/cpu/engine.cpp
  src/lsh/cpu/buckets.cpp)
add_library(warpgather::warpgather ALIAS warpgather)
target_compile_definitions(warpgather PRIVATE WARPGATHER_CONTEXT=CpuContext)
target_include_directories(warpgather PUBLIC ${WARPGATHER_PUBLIC_HEADERS})
target_compile_features(warpgather PUBLIC cxx_std_20)
target_link_libraries(warpgather PRIVATE $<BUILD_INTERFACE:warpgather_options>)

include(cmake/CpuKernels.cmake)
warpgather_add_cpu_kernels(warpgather
  FUSED src/sampling/attention/cpu/kernels.cpp src/sampling/aggregation/cpu/kernels.cpp
        src/lsh/cpu/hash.cpp src/lsh/cpu/rows.cpp src/lsh/cpu/sums.cpp
        src/max_pool2d/cpu/maxima.cpp src/max_pool2d/cpu/gradients.cpp
        src/glue/cpu/anchor_softmax_kernel.cpp
  UNFUSED src/sampling/attention/cpu/samples.cpp src/sampling/aggregation/cpu/samples.cpp)

include(cmake/Cuda.cmake)
if(WARPGATHER_HAS_CUDA)
  add_library(warpgather_cuda STATIC
    ${entries}
    src/cuda/runtime.cpp
    src/sampling/cuda/levels.cu
    src/cuda/cast.cu
    src/sampling/cuda/sorted_scatter/plan.cpp
    src/sampling/cuda/sorted_scatter/radix_sort.cu
    src/sampling/cuda/sorted_scatter/row_sums.cu
    src/sampling/attention/cuda/engine.cu
    src/sampling/attention/cuda/tuning.cpp
    src/sampling/attention/cuda/gather/forward.cu
    src/sampling/attention/cuda/gather/sample_gradients.cu
    src/sampling/attention/cuda/patches/backward.cu
    src/sampling/attention/cuda/patches/shape.cpp
    src/sampling/attention/cuda/scatter/atomic.cu
    src/sampling/attention/cuda/scatter/bands/band.cu
    src/sampling/attention/cuda/scatter/bands/bins.cu
    src/sampling/attention/cuda/scatter/bands/shape.cpp
    src/sampling/attention/cuda/scatter/choice.cpp
    src/sampling/attention/cuda/scatter/cost.cpp
    src/sampling/attention/cuda/scatter/small_map.cu
    src/sampling/attention/cuda/scatter/sort_queries.cu
    src/sampling/attention/cuda/scatter/sorted.cu
    src/sampling/attention/cuda/pack.cu
    src/sampling/attention/cuda/reference_gradient.cu
    src/max_pool2d/cuda/engine.cpp
    src/max_pool2d/cuda/tuning.cpp
    src/max_pool2d/cuda/sliding/tiles.cu
    src/max_pool2d/cuda/sliding/pixels.cu
    src/max_pool2d/cuda/rings.cu
    src/max_pool2d/cuda/scatter.cu
    src/max_pool2d/cuda/subwarps.cu
    src/max_pool2d/cuda/general_maxima.cu
    src/max_pool2d/cuda/general_gradients.cu
    src/max_pool2d/cuda/indices.cu
    src/sampling/aggregation/cuda/engine.cu
    src/sampling/aggregation/cuda/tuning.cpp
    src/sampling/aggregation/cuda/forward.cu
    src/sampling/aggregation/cuda/sample_gradients.cu
    src/sampling/aggregation/cuda/feature_gradient.cu
    src/glue/cuda/anchor_softmax.cu
    src/glue/cuda/column_sums.cu
    src/glue/cuda/map_copy.cu
    src/glue/cuda/masked_rows.cu
    src/lsh/cuda/engine.cpp
    src/lsh/cuda/tuning.cpp
    src/lsh/cuda/hash/butterflies.cu
    src/lsh/cuda/hash/tensor_cores.cu
    src/lsh/cuda/buckets.cu
    src/lsh/cuda/rows.cu
    src/lsh/cuda/tables/lists.cu
    src/lsh/cuda/tables/sums.cu
    src/lsh/cuda/pairs/stages.cu
    src/lsh/cuda/pairs/sums.cu)
  add_library(warpgather::cuda ALIAS warpgather_cuda)
  set_target_properties(warpgather_cuda PROPERTIES EXPORT_NAME cuda)
  target_compile_definitions(warpgather_cuda PRIVATE WARPGATHER_CONTEXT=CudaContext)
  target_link_libraries(warpgather_cuda
    PUBLIC warpgather
    PRIVATE $<BUILD_INTERFACE:warpgather_options> $<BUILD_INTERFACE:warpgather_cuda_headers>
            $<INSTALL_INTERFACE:CUDA::cudart_static>)
  set_source_files_properties(src/cuda/runtime.cpp PROPERTIES
    COMPILE_DEFINITIONS "WARPGATHER_CUDA_ARCHITECTURES=\"${WARPGATHER_CUDA_DESCRIPTION}\"")
endif()

if(WARPGATHER_INSTALL)
  add_subdirectory(bindings/c)
  include(cmake/Install.cmake)
else()
  add_subdirectory(bindings/c EXCLUDE_FROM_ALL)
endif()
if(WARPGATHER_TORCH)
  add_subdirectory(bindings/torch)
endif()
if(WARPGATHER_ONNXRUNTIME)
  add_subdirectory(bindings/onnxruntime)
endif()
if(WARPGATHER_TESTS OR WARPGATHER_FUZZ)
  add_subdirectory(tests/native/fuzz)
endif()
if(WARPGATHER_TESTS)
  enable_testing()
  add_subdirectory(tests/native/core)
endif()
