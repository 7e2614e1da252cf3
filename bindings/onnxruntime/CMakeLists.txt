# The custom-operator library. It needs ONNX Runtime's C header, and links to nothing of it.
find_path(WARPGATHER_ONNXRUNTIME_INCLUDE onnxruntime_c_api.h
  HINTS ${ONNXRUNTIME_ROOT} ENV ONNXRUNTIME_ROOT
  PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session
                onnxruntime onnxruntime/core/session
  NO_CACHE)
set(api_version 0)
if(WARPGATHER_ONNXRUNTIME_INCLUDE)
  file(STRINGS ${WARPGATHER_ONNXRUNTIME_INCLUDE}/onnxruntime_c_api.h definition
       REGEX "^#define ORT_API_VERSION ")
  string(REGEX MATCH "[0-9]+" api_version "${definition}")
endif()
if(NOT api_version GREATER_EQUAL 17)
  set(problem "found no onnxruntime_c_api.h of ONNX Runtime 1.17 or later. Set ONNXRUNTIME_ROOT to \
the folder that holds its `include`")
  if(NOT WARPGATHER_ONNXRUNTIME STREQUAL "AUTO")
    message(FATAL_ERROR "WARPGATHER_ONNXRUNTIME is ${WARPGATHER_ONNXRUNTIME}, but CMake ${problem}")
  endif()
  message(STATUS "Not building the ONNX Runtime library: ${problem}")
  return()
endif()

add_library(warpgather_onnxruntime MODULE library.cpp runtime.cpp)
target_include_directories(warpgather_onnxruntime SYSTEM PRIVATE ${WARPGATHER_ONNXRUNTIME_INCLUDE})
target_compile_options(warpgather_onnxruntime PRIVATE -Wall -Wextra)
target_link_libraries(warpgather_onnxruntime PRIVATE warpgather)
# Never unloaded, because sessions hold pointers to its operators and outlive their options.
target_link_options(warpgather_onnxruntime PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map" "LINKER:-z,nodelete"
  "LINKER:--no-undefined")
set_property(TARGET warpgather_onnxruntime PROPERTY LINK_DEPENDS
  ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

if(WARPGATHER_TORCH)
  install(TARGETS warpgather_onnxruntime LIBRARY DESTINATION warpgather)
elseif(SKBUILD)  # The package in serving/.
  install(TARGETS warpgather_onnxruntime LIBRARY DESTINATION warpgather_onnxruntime)
  install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
elseif(WARPGATHER_INSTALL)
  install(TARGETS warpgather_onnxruntime LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
