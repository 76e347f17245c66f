#include <doctest/doctest.h>

#include "embedding/read_titles.hpp"
#include "support/scratch_folder.hpp"

namespace embedding_test {

/// The titles of the items 11, 7 and 300.
std::vector<std::string> titles_in(const std::string& bytes) {
  embedding::ratings rated;
  for (const char* id : {"11", "7", "300"}) rated.item_ids.number_of(id);
  rated.items = 3;
  const test::scratch_folder folder;
  test::write_file(folder / "items", bytes);
  return embedding::titles_reader(folder / "items", rated).read();
}

TEST_CASE("titles read alike, however they are written") {
  const std::vector<std::string> expected{"Sea, The (1995)", "Caf\xc3\xa9: 2", ""};
  for (const char* form : {
           "movieId,title,genres\n5,Unrated,A|B\n7,Caf\xc3\xa9: 2,A|B\n11,\"Sea, The (1995)\",B|C\n",
           "7|Caf\xe9: 2|01-Jan-1995||0|1\n11|Sea, The (1995)|01-Jan-1995||1|0\n",
           "7::Caf\xe9: 2::A|B\r\n11::Sea, The (1995)::B|C\r\n",
           "Films, 2024\n\nYear;Title;Movie ID\n1;Caf\xc3\xa9: 2;7\n2;Sea, The (1995);11\n3;;300\n",
           "# name\tid\nCaf\xc3\xa9: 2\t7\nSea, The (1995)\t11\n",
           "Nr;Titel\n7;Caf\xc3\xa9: 2\n# more\n11;Sea, The (1995)\n7;Caf\xc3\xa9: 2\n",
           "id,title,plot\n7,Caf\xc3\xa9: 2,\"a\n300,b\"\nid,title,plot\n11,\"Sea, The (1995)\"\n",
       }) {
    CAPTURE(std::string(form));
    CHECK(titles_in(form) == expected);
  }
}

TEST_CASE("a bad file of titles is refused with its cause") {
  const auto refuses = [](const char* bytes, const char* cause) {
    CHECK_THROWS_WITH(titles_in(bytes), doctest::Contains(cause));
  };
  refuses("", "is empty");
  refuses("Up\nDown\n", "not rows of an id and a title");
  refuses("item,title\n", "and no rows");
  refuses("7.0,Up\n11.0,Down\n", R"(its ids are like "7.0", and the ratings' like "11")");
  refuses("item,title\n7,\n", "has no titles in column 2");
  refuses("movieId,genres\n7,Drama\n", "line 1 names no title column");
  refuses("userId,movieId,rating\n1,7,4\n", "line 1 names no title column");
  refuses("7\t11\t4\n7\t300\t2\n", "has numbers in column 2");
  refuses("item,title,title\n7,Up,Hoch\n", "names two title columns");
  refuses("item,title\n7,Up\n11,Sea, The\n", "line 3 has 3 fields where 2 are expected; put quotes");
  refuses("7,Up\n300,Down\n11;Sea\n", "line 3 has 1 field where 2");
  refuses("7,Up\n11,\"Sea\n", "line 2 opens a quote");
  refuses("7,Up\n7,Down\n", "line 2 gives the item \"7\" a second title");
}

}  // namespace embedding_test
