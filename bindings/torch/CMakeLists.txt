# Only the stable headers and libtorch.so are needed; find_package(Torch) would bring CUDA settings.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${torch_dir}/include/torch/csrc/stable/c/shim.h")
  message(FATAL_ERROR "warpgather needs PyTorch 2.10 or later in ${Python_EXECUTABLE}")
endif()

function(warpgather_add_binding name core)
  add_library(${name} MODULE tensor.cpp ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE ${torch_dir}/include)
  target_compile_definitions(${name} PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  target_compile_options(${name} PRIVATE -Wall -Wextra)
  target_link_libraries(${name} PRIVATE ${core})
  # libtorch.so has no symbols of its own. It leads the loader to the CPU and CUDA libraries of
  # whichever PyTorch has been imported, so a CPU build of PyTorch can build the CUDA binding too.
  # The static CUDA runtime stays private, apart from PyTorch's.
  target_link_options(${name} PRIVATE
    "LINKER:--push-state,--no-as-needed,${torch_dir}/lib/libtorch.so,--pop-state"
    "LINKER:--exclude-libs,ALL")
  install(TARGETS ${name} LIBRARY DESTINATION warpgather)
endfunction()

warpgather_add_binding(warpgather_torch warpgather cpu.cpp)
if(WARPGATHER_HAS_CUDA)
  # Apart, because CPU builds of PyTorch lack the call that gives the current stream.
  warpgather_add_binding(warpgather_torch_cuda warpgather_cuda cuda.cpp)
  target_compile_definitions(warpgather_torch_cuda PRIVATE USE_CUDA)
endif()
