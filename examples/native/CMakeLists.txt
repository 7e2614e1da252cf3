# A project of its own. It uses an installed warpgather, or builds the one in -DWARPGATHER_SOURCE.
cmake_minimum_required(VERSION 3.25)
project(warpgather_examples LANGUAGES C CXX)

if(WARPGATHER_SOURCE)
  include(FetchContent)
  FetchContent_Declare(warpgather SOURCE_DIR ${WARPGATHER_SOURCE})
  FetchContent_MakeAvailable(warpgather)
else()
  find_package(warpgather 0.1 REQUIRED OPTIONAL_COMPONENTS cuda)
endif()
find_package(Threads REQUIRED)

add_executable(from_c from_c.c)
target_link_libraries(from_c PRIVATE warpgather::c m)

add_executable(from_cpp from_cpp.cpp)
target_link_libraries(from_cpp PRIVATE warpgather::warpgather Threads::Threads)

if(TARGET warpgather::cuda)
  target_link_libraries(from_cpp PRIVATE warpgather::cuda)
  # For the programs' own memory and streams.
  find_package(CUDAToolkit REQUIRED)
  foreach(program from_c from_cpp)
    target_compile_definitions(${program} PRIVATE WITH_CUDA)
    target_link_libraries(${program} PRIVATE CUDA::cudart_static)
  endforeach()
endif()
