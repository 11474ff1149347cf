enable_language(C)

# Built with the project's warnings, and so known to clang-tidy.
set(examples "${PROJECT_SOURCE_DIR}/examples")
add_library(foveal_strict_c99 OBJECT "${examples}/c/attention.c")
set_target_properties(foveal_strict_c99 PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(foveal_strict_c99 PRIVATE foveal foveal_internal)
target_compile_options(foveal_strict_c99 PRIVATE -pedantic-errors -Werror=strict-prototypes
                                                 -Werror=padded)
add_library(foveal_cpp_example OBJECT "${examples}/cpp/attention.cpp")
target_link_libraries(foveal_cpp_example PRIVATE foveal foveal_internal)

set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
add_test(NAME Package.Installs COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}"
                                       --component libraries --prefix "${prefix}")
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)

foreach(language IN ITEMS c cpp)
  add_test(NAME Package.BuildsAndRunsTheExample.${language}
           COMMAND "${CMAKE_CTEST_COMMAND}" --build-and-test "${examples}/${language}" ${language}
                   --build-generator "${CMAKE_GENERATOR}" --build-makeprogram "${CMAKE_MAKE_PROGRAM}"
                   --build-options "-DCMAKE_PREFIX_PATH=${prefix}" --no-warn-unused-cli
                                   "-DCMAKE_C_COMPILER=${CMAKE_C_COMPILER}"
                                   "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
                   --test-command attention)
  set_tests_properties(Package.BuildsAndRunsTheExample.${language}
                       PROPERTIES FIXTURES_REQUIRED installed)
endforeach()

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_test(NAME Package.ExportsTheHeadersFunctionsAlone
           COMMAND "${CMAKE_COMMAND}" "-DNM=${CMAKE_NM}" "-DLIBRARY=$<TARGET_FILE:foveal_c>"
                   "-DHEADER=${PROJECT_SOURCE_DIR}/include/foveal/foveal.h"
                   -P "${CMAKE_CURRENT_SOURCE_DIR}/check_exports.cmake")
endif()
