// A file is kSignature, the checksum of the rest, the key and the content. Holding the whole key
// makes a collision of file names a miss rather than the wrong kernel.
#include "cuda/runtime/disk_cache.hpp"

#include <cstdio>
#include <iomanip>
#include <memory>
#include <random>

#ifndef _WIN32
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

#include "core/environment.hpp"
#include "core/text.hpp"

namespace foveal::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSignature = "foveal kernel 1\n";
constexpr std::string_view kExtension = ".kernel";
constexpr int kHashDigits = 16;
constexpr uintmax_t kMaxFileBytes = 64 << 20;

std::string hexadecimal(uint64_t value) {
  return concat(std::hex, std::setfill('0'), std::setw(kHashDigits), value);
}

/// 64-bit FNV-1a.
std::string hash_of(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325ULL;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3ULL;
  return hexadecimal(hash);
}

std::string key_field(std::string_view key) { return concat("\n", key.size(), "\n", key); }

#ifdef _WIN32
// A user's cache folder is private there unless its owner has shared it.
bool others_may_write(const fs::path&) { return false; }
bool others_may_write(std::FILE*) { return false; }

std::FILE* create_file(const fs::path& path) { return std::fopen(path.string().c_str(), "wbx"); }
#else
bool others_may_write(const struct stat& status) {
  return (status.st_uid != geteuid() && status.st_uid != 0) ||
         (status.st_mode & (S_IWGRP | S_IWOTH)) != 0;
}

bool others_may_write(const fs::path& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && others_may_write(status);
}

/// Asked of the open file, since whoever can write to a folder above the cache could swap it.
bool others_may_write(std::FILE* file) {
  struct stat status{};
  return fstat(fileno(file), &status) != 0 || others_may_write(status);
}

/// Others may never write to it, whatever the umask.
std::FILE* create_file(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
  return descriptor < 0 ? nullptr : fdopen(descriptor, "wb");
}
#endif

bool write_new_file(const fs::path& path, std::string_view content) {
  std::FILE* file = create_file(path);
  if (file == nullptr) return false;
  const bool written = std::fwrite(content.data(), 1, content.size(), file) == content.size();
  return std::fclose(file) == 0 && written;
}

std::optional<std::string> read_file(const fs::path& path) {
  std::error_code error;
  const uintmax_t bytes = fs::file_size(path, error);
  if (error || bytes > kMaxFileBytes) return std::nullopt;
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(
      std::fopen(path.string().c_str(), "rb"), std::fclose);
  if (!file || others_may_write(file.get())) return std::nullopt;
  std::string content(bytes, '\0');
  if (std::fread(content.data(), 1, bytes, file.get()) != bytes) return std::nullopt;
  return content;
}

void keep_others_from_writing(const fs::path& path) {
  std::error_code ignored;
  fs::permissions(path, fs::perms::group_write | fs::perms::others_write, fs::perm_options::remove,
                  ignored);
}

}  // namespace

DiskCache DiskCache::from_environment() {
  if (const auto folder = environment("FOVEAL_CACHE_DIR")) return DiskCache(*folder);
  for (const char* variable : {"XDG_CACHE_HOME", "LOCALAPPDATA"}) {
    if (const auto root = environment(variable)) return DiskCache(fs::path(*root) / "foveal");
  }
  if (const auto home = environment("HOME")) return DiskCache(fs::path(*home) / ".cache/foveal");
  return DiskCache({});
}

bool DiskCache::is_trusted() const { return !others_may_write(folder_); }

fs::path DiskCache::file_of(std::string_view key) const {
  return folder_ / concat(hash_of(key), kExtension);
}

std::optional<std::string> DiskCache::load(std::string_view key) const {
  if (folder_.empty() || !is_trusted()) return std::nullopt;
  const auto file = read_file(file_of(key));
  const size_t header_bytes = kSignature.size() + kHashDigits;
  if (!file || file->size() < header_bytes) return std::nullopt;
  const std::string_view body = std::string_view(*file).substr(header_bytes);
  const std::string field = key_field(key);
  if (!file->starts_with(concat(kSignature, hash_of(body), field))) return std::nullopt;
  if (body.size() == field.size()) return std::nullopt;
  return std::string(body.substr(field.size()));
}

void DiskCache::store(std::string_view key, std::string_view content) const {
  if (folder_.empty()) return;
  std::error_code error;
  if (fs::create_directories(folder_, error)) keep_others_from_writing(folder_);
  if (!is_trusted()) return;

  std::random_device random;
  const fs::path draft = folder_ / (hexadecimal(uint64_t{random()} << 32 | random()) + ".draft");
  const std::string body = concat(key_field(key), content);
  if (write_new_file(draft, concat(kSignature, hash_of(body), body)))
    fs::rename(draft, file_of(key), error);
  fs::remove(draft, error);
}

DiskCache::Usage DiskCache::usage() const {
  Usage usage;
  std::error_code error;
  for (fs::directory_iterator entry(folder_, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    std::error_code vanished;
    const uintmax_t bytes = entry->file_size(vanished);
    if (vanished || entry->path().extension() != kExtension || others_may_write(entry->path()))
      continue;
    usage.files += 1;
    usage.bytes += bytes;
  }
  return usage;
}

}  // namespace foveal::cuda
