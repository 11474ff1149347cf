#include "cuda/runtime/disk_cache.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <random>

namespace foveal::cuda {
namespace {

namespace fs = std::filesystem;

class DiskCacheTest : public testing::Test {
 protected:
  void SetUp() override {
    cache_.store("key", "content");
    file_ = fs::directory_iterator(folder_)->path();
    std::getline(std::ifstream(file_, std::ios::binary), stored_, '\0');
  }
  void TearDown() override { fs::remove_all(folder_); }

  void overwrite(const std::string& bytes) const {
    std::ofstream(file_, std::ios::binary) << bytes;
  }

  fs::path folder_ =
      fs::temp_directory_path() / ("foveal-" + std::to_string(std::random_device()()));
  DiskCache cache_{folder_};
  fs::path file_;
  std::string stored_;
};

TEST_F(DiskCacheTest, ReturnsWhatWasStoredUnderTheKey) {
  EXPECT_EQ(cache_.load("key"), "content");
  EXPECT_EQ(cache_.load("other"), std::nullopt);
  EXPECT_EQ(cache_.usage().files, 1U);
  EXPECT_EQ(cache_.usage().bytes, stored_.size());
}

TEST_F(DiskCacheTest, MissesASoundFileWithNoKernelInIt) {
  overwrite("foveal kernel 1\n80d268773b2658ff\n3\nkey");
  EXPECT_EQ(cache_.load("key"), std::nullopt);
}

#ifndef _WIN32
TEST_F(DiskCacheTest, DoesNotCountAFileThatItWouldIgnore) {
  fs::permissions(file_, fs::perms::group_write, fs::perm_options::add);
  EXPECT_EQ(cache_.usage().files, 0U);
}
#endif

TEST_F(DiskCacheTest, MissesAFileCutOrChangedAtAnyByte) {
  for (size_t position = 0; position < stored_.size(); ++position) {
    overwrite(stored_.substr(0, position));
    EXPECT_EQ(cache_.load("key"), std::nullopt) << position;
    std::string changed = stored_;
    changed[position] ^= 1;
    overwrite(changed);
    EXPECT_EQ(cache_.load("key"), std::nullopt) << position;
  }
  cache_.store("key", "content");
  EXPECT_EQ(cache_.load("key"), "content");
}

TEST_F(DiskCacheTest, MissesWhatAnotherUserCouldHaveWritten) {
  for (const fs::path& path : {folder_, file_}) {
    for (const fs::perms write : {fs::perms::group_write, fs::perms::others_write}) {
      fs::permissions(path, write, fs::perm_options::add);
      EXPECT_EQ(cache_.load("key"), std::nullopt) << path;
      fs::permissions(path, write, fs::perm_options::remove);
      EXPECT_EQ(cache_.load("key"), "content") << path;
    }
    if (chown(path.c_str(), geteuid() + 1, getegid()) != 0) continue;  // Only root may.
    EXPECT_EQ(cache_.load("key"), std::nullopt) << path;
    ASSERT_EQ(chown(path.c_str(), geteuid(), getegid()), 0);
  }
}

TEST_F(DiskCacheTest, MissesAnotherKeysFile) {
  fs::remove(file_);
  cache_.store("other", "content");
  fs::rename(fs::directory_iterator(folder_)->path(), file_);
  EXPECT_EQ(cache_.load("key"), std::nullopt);
}

}  // namespace
}  // namespace foveal::cuda
