# Apart from the library, since the Python package has these functions in one of its own.
add_library(warpgather_c_functions OBJECT build_info.cpp call.cpp lsh_primitives.cpp max_pool2d.cpp
                                          sums.cpp)
target_compile_definitions(warpgather_c_functions PRIVATE WARPGATHER_VERSION="${PROJECT_VERSION}")
target_link_libraries(warpgather_c_functions PRIVATE warpgather warpgather_options)
set_target_properties(warpgather_c_functions PROPERTIES CXX_VISIBILITY_PRESET default)
if(WARPGATHER_HAS_CUDA)
  target_compile_definitions(warpgather_c_functions PRIVATE WARPGATHER_HAS_CUDA
    "WARPGATHER_CUDA_BUILD=\"CUDA ${WARPGATHER_CUDA_RELEASE}, architectures ${WARPGATHER_CUDA_DESCRIPTION}\"")
  target_link_libraries(warpgather_c_functions PRIVATE warpgather_cuda warpgather_cuda_headers)
endif()

add_library(warpgather_c SHARED)
add_library(warpgather::c ALIAS warpgather_c)
target_include_directories(warpgather_c PUBLIC ${WARPGATHER_PUBLIC_HEADERS})
target_link_libraries(warpgather_c PRIVATE $<BUILD_INTERFACE:warpgather_c_functions>)

# The script also hides the standard library's templates and the static CUDA runtime, which a
# visibility attribute would not.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(APPLE)
  target_link_options(warpgather_c PRIVATE "LINKER:-exported_symbol,_warpgather_*")
else()
  target_link_options(warpgather_c PRIVATE "LINKER:--version-script=${exports}")
endif()
set_target_properties(warpgather_c PROPERTIES LINK_DEPENDS ${exports} SOVERSION 1 EXPORT_NAME c)
