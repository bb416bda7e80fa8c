#include "platform/codegen/disk_cache.h"

#include <fstream>

#include "tests/support/environment.h"
#include "tests/support/scoped_setting.h"

namespace lodflow::test {
namespace {

class DiskCacheTest : public testing::Test {
 protected:
  std::vector<Path> Files() const { return {std::filesystem::directory_iterator(folder), {}}; }

  const Scratch scratch;
  const Path folder = scratch / "not" / "yet";
  const DiskCache cache{folder};
  const std::string value{"machine\0code", 12};
};

TEST_F(DiskCacheTest, FindsWhatWasStored) {
  EXPECT_EQ(cache.Find("key"), std::nullopt);
  cache.Store("key", "old");
  cache.Store("key", value);
  cache.Store("other", "");
  EXPECT_EQ(DiskCache(folder).Find("key"), value);
  EXPECT_EQ(cache.Find("other"), "");
  EXPECT_EQ(Files().size(), 2U);
}

TEST_F(DiskCacheTest, MissesAnEntryThatIsDamagedOrCutAnywhere) {
  cache.Store("key", value);
  const Path file = Files().at(0);
  const std::string whole = ReadFile(file);
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string damaged = whole;
    damaged[at] ^= 1;
    for (const std::string& contents : {damaged, whole.substr(0, at), whole + whole[at]}) {
      std::ofstream(file) << contents;
      EXPECT_EQ(cache.Find("key"), std::nullopt) << at;
    }
  }
  cache.Store("key", value);
  EXPECT_EQ(cache.Find("key"), value);
}

TEST_F(DiskCacheTest, ComparesTheWholeKey) {
  cache.Store("one", value);
  const Path first = Files().at(0);
  const std::string contents = ReadFile(first);
  remove(first);
  cache.Store("two", value);
  std::ofstream(Files().at(0)) << contents;
  EXPECT_EQ(cache.Find("two"), std::nullopt);
}

TEST_F(DiskCacheTest, DropsWhatWasUsedLongestAgoAndNothingForeign) {
  const DiskCache small(folder, 3500);
  const std::string kilobyte(1000, 'x');
  const Path foreign = scratch.Write("not/yet/0123456789abcdef", kilobyte + kilobyte);
  for (const char* key : {"a", "b", "c"}) {
    small.Store(key, kilobyte);
    for (const Path& file : Files())
      last_write_time(file, last_write_time(file) - std::chrono::hours(1));
  }
  EXPECT_EQ(small.Find("a"), kilobyte);
  small.Store("d", kilobyte);
  EXPECT_EQ(small.Find("b"), std::nullopt);
  for (const char* key : {"a", "c", "d"}) EXPECT_EQ(small.Find(key), kilobyte) << key;
  EXPECT_TRUE(exists(foreign));
}

// Permissions would not stop root, so other things are in the way.
TEST_F(DiskCacheTest, KeepsNothingWhereItCannotWrite) {
  for (const Path& unusable : {scratch.Write("file", "") / "cache", Path()}) {
    DiskCache(unusable).Store("key", value);
    EXPECT_EQ(DiskCache(unusable).Find("key"), std::nullopt);
  }
  cache.Store("key", value);
  const Path file = Files().at(0);
  remove(file);
  create_directory(file);
  cache.Store("key", value);
  EXPECT_EQ(cache.Find("key"), std::nullopt);
  EXPECT_THAT(Files(), testing::ElementsAre(file));
}

TEST(CacheFolder, FollowsTheEnvironment) {
  EXPECT_EQ(CacheFolder(), BuildFolder() / "cache");
  const auto with = [](const char* own, const char* all, const char* home) {
    const ScopedSetting settings[] = {
        {"LODFLOW_CACHE", own}, {"XDG_CACHE_HOME", all}, {"HOME", home}};
    return CacheFolder();
  };
  EXPECT_EQ(with("own", "/all", "/home"), "own");
  EXPECT_EQ(with("", "/all", "/home"), "/all/lodflow");
  EXPECT_EQ(with("", "", "/home"), "/home/.cache/lodflow");
  EXPECT_EQ(with("", "", ""), "");
}

}  // namespace
}  // namespace lodflow::test
