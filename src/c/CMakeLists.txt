file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(foveal_c SHARED ${sources})
add_library(foveal::c ALIAS foveal_c)
target_include_directories(foveal_c PUBLIC ${public_headers})
target_link_libraries(foveal_c PRIVATE foveal foveal_internal)
# The C interface only ever grows, so this number does not follow the version.
set_target_properties(foveal_c PROPERTIES SOVERSION 1 EXPORT_NAME c)

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # Hidden visibility alone leaves the standard library's templates exported. Unloading would pull
  # the code from under the threads and kernels that the library keeps for the life of the process.
  set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
  target_link_options(foveal_c PRIVATE "LINKER:--version-script=${exports}" LINKER:-z,nodelete)
  set_target_properties(foveal_c PROPERTIES LINK_DEPENDS "${exports}")
endif()
