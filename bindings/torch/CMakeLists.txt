# The kernels, once. It links to nothing of PyTorch: any version calls its C interface, and the
# bindings below call its C++ functions.
add_library(warpgather_kernels SHARED glue.cpp host.cpp)
target_include_directories(warpgather_kernels PUBLIC ${WARPGATHER_PUBLIC_HEADERS})
target_link_libraries(warpgather_kernels PRIVATE warpgather_c_functions warpgather_options)
if(WARPGATHER_HAS_CUDA)
  target_compile_definitions(warpgather_kernels PRIVATE WARPGATHER_HAS_CUDA)
endif()
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(warpgather_kernels PRIVATE "LINKER:--version-script=${exports}"
                    "LINKER:--no-undefined")
set_property(TARGET warpgather_kernels PROPERTY LINK_DEPENDS ${exports})
# The script can export only what the compiler has not hidden.
foreach(target warpgather_kernels warpgather warpgather_cuda)
  if(TARGET ${target})
    set_property(TARGET ${target} PROPERTY CXX_VISIBILITY_PRESET default)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
  endif()
endforeach()
install(TARGETS warpgather_kernels LIBRARY DESTINATION warpgather)

# Only the stable headers and libtorch.so are needed; find_package(Torch) would bring CUDA settings.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${torch_dir}/include/torch/csrc/stable/c/shim.h")
  message(STATUS "${Python_EXECUTABLE} has no PyTorch 2.10, so calls will use the C interface")
  return()
endif()

function(warpgather_add_binding name)
  add_library(${name} MODULE tensor.cpp ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE ${torch_dir}/include)
  target_compile_definitions(${name} PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
  target_compile_options(${name} PRIVATE -Wall -Wextra)
  target_link_libraries(${name} PRIVATE warpgather_kernels)
  # libtorch.so has no symbols of its own. It leads the loader to the CPU and CUDA libraries of
  # whichever PyTorch has been imported, so a CPU build of PyTorch can build the CUDA binding too.
  target_link_options(${name} PRIVATE
    "LINKER:--push-state,--no-as-needed,${torch_dir}/lib/libtorch.so,--pop-state")
  set_property(TARGET ${name} PROPERTY INSTALL_RPATH "$ORIGIN")
  install(TARGETS ${name} LIBRARY DESTINATION warpgather)
endfunction()

warpgather_add_binding(warpgather_torch cpu.cpp)
if(WARPGATHER_HAS_CUDA)
  # Apart, because CPU builds of PyTorch lack the call that gives the current stream.
  warpgather_add_binding(warpgather_torch_cuda cuda.cpp)
  target_compile_definitions(warpgather_torch_cuda PRIVATE USE_CUDA)
endif()
