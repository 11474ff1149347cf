# Fails unless the symbols that LIBRARY exports are the functions that HEADER declares.
execute_process(COMMAND "${NM}" --dynamic --defined-only "${LIBRARY}" OUTPUT_VARIABLE table
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^ \n]+\n" exported "${table}")
list(TRANSFORM exported STRIP)

file(READ "${HEADER}" header)
string(REGEX MATCHALL "\nFOVEAL_API[^(]+" declared "${header}")
list(TRANSFORM declared REPLACE ".*[ \n]" "")

list(SORT exported)
list(SORT declared)
if(NOT declared OR NOT exported STREQUAL declared)
  message(FATAL_ERROR "Exported: ${exported}\nDeclared: ${declared}")
endif()
