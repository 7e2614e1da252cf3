# The package for find_package(warpgather).
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/warpgather)

install(DIRECTORY include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS warpgather warpgather_c EXPORT warpgather-targets)
install(EXPORT warpgather-targets NAMESPACE warpgather:: DESTINATION ${package_dir})
if(WARPGATHER_HAS_CUDA)
  # Apart, so that only those who link it need a CUDA toolkit.
  install(TARGETS warpgather_cuda EXPORT warpgather-cuda-targets)
  install(EXPORT warpgather-cuda-targets NAMESPACE warpgather:: DESTINATION ${package_dir})
  string(REGEX MATCH "^[0-9]+" toolkit_major ${WARPGATHER_CUDA_RELEASE})
endif()

configure_file(cmake/warpgather-config.cmake.in warpgather-config.cmake @ONLY)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/warpgather-config-version.cmake
                                 COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/warpgather-config.cmake
              ${PROJECT_BINARY_DIR}/warpgather-config-version.cmake DESTINATION ${package_dir})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})
