add_library(warpgather_c SHARED build_info.cpp call.cpp max_pool2d.cpp sums.cpp)
add_library(warpgather::c ALIAS warpgather_c)
target_include_directories(warpgather_c PUBLIC ${WARPGATHER_PUBLIC_HEADERS})
target_compile_definitions(warpgather_c PRIVATE WARPGATHER_VERSION="${PROJECT_VERSION}")
target_link_libraries(warpgather_c PRIVATE warpgather $<BUILD_INTERFACE:warpgather_options>)
if(WARPGATHER_HAS_CUDA)
  target_compile_definitions(warpgather_c PRIVATE WARPGATHER_HAS_CUDA
    "WARPGATHER_CUDA_BUILD=\"CUDA ${WARPGATHER_CUDA_RELEASE}, architectures ${WARPGATHER_CUDA_DESCRIPTION}\"")
  target_link_libraries(warpgather_c PRIVATE warpgather_cuda $<BUILD_INTERFACE:warpgather_cuda_headers>)
endif()

# The script also hides the standard library's templates and the static CUDA runtime, which a
# visibility attribute would not.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(APPLE)
  target_link_options(warpgather_c PRIVATE "LINKER:-exported_symbol,_warpgather_*")
else()
  target_link_options(warpgather_c PRIVATE "LINKER:--version-script=${exports}")
endif()
set_target_properties(warpgather_c PROPERTIES
  CXX_VISIBILITY_PRESET default LINK_DEPENDS ${exports} SOVERSION 1 EXPORT_NAME c)
