# Writes OUTPUT, a C++ file that holds the text of each header in PATHS, relative to ROOT.
# The texts are byte arrays because some compilers limit the length of a string literal.
set(arrays "")
set(rows "")
set(hashes "")
foreach(path IN LISTS PATHS)
  file(READ "${ROOT}/${path}" bytes HEX)
  string(REGEX REPLACE "^(src|include)/" "" name "${path}")
  string(SHA256 hash "${name}:${bytes}")
  string(APPEND hashes "${hash}")
  string(REGEX REPLACE "(..)" "'\\\\x\\1'," bytes "${bytes}")
  string(MAKE_C_IDENTIFIER "${name}" identifier)
  string(APPEND arrays "const char ${identifier}[] = {${bytes}0};\n")
  string(APPEND rows "    {\"${name}\", ${identifier}},\n")
endforeach()
string(SHA256 digest "${hashes}")

file(WRITE "${OUTPUT}" "#include \"cuda/runtime/embedded_sources.hpp\"
namespace foveal::cuda {
namespace {
${arrays}
const EmbeddedSource kSources[] = {
${rows}};
}  // namespace
std::span<const EmbeddedSource> embedded_sources() { return kSources; }
const char* embedded_sources_digest() { return \"${digest}\"; }
}  // namespace foveal::cuda
")
