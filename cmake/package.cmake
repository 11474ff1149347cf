# Installs both libraries, their headers and what find_package(foveal) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/foveal")
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME libraries)

install(DIRECTORY include/ "${PROJECT_BINARY_DIR}/include/" TYPE INCLUDE)
foreach(library IN ITEMS foveal foveal_c)
  install(TARGETS ${library} EXPORT ${library}-targets
          INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  install(EXPORT ${library}-targets NAMESPACE foveal:: DESTINATION "${package_folder}")
endforeach()

get_directory_property(with_openmp DIRECTORY src/cpu DEFINITION OpenMP_CXX_FOUND)
configure_file(cmake/foveal-config.cmake.in foveal-config.cmake @ONLY)
write_basic_package_version_file(foveal-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/foveal-config.cmake"
              "${PROJECT_BINARY_DIR}/foveal-config-version.cmake" DESTINATION "${package_folder}")
