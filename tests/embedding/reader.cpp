#include <doctest/doctest.h>

#include "embedding/read_ratings.hpp"
#include "embedding/text.hpp"
#include "support/scratch_folder.hpp"

namespace embedding_test {

using doctest::Contains;

embedding::ratings parse(const std::string& bytes, embedding::bad_rows policy = embedding::bad_rows::refuse) {
  const test::scratch_folder folder;
  test::write_file(folder / "r", bytes);
  return embedding::read_ratings(folder / "r", policy);
}

std::string numbered(const embedding::ratings& all) {
  std::string text;
  for (const embedding::rating& row : all.rows)
    text += embedding::concat(row.user, " ", row.item, " ", row.value, "; ");
  return text;
}

std::string widened(const std::string& text, std::size_t unit_bytes, bool big_endian) {
  std::string wide;
  for (const char letter : text)
    wide += big_endian ? std::string(unit_bytes - 1, '\0') + letter : letter + std::string(unit_bytes - 1, '\0');
  return wide;
}

std::string comment_lines(std::size_t count) {
  std::string text;
  for (std::size_t i = 0; i < count; ++i) text += "# licence\n";
  return text;
}

TEST_CASE("ratings read alike, however they are written") {
  const std::string clean =
      "userId,movieId,rating,timestamp\n7,30,4.5,881250949\n7,10,3,881250950\n2,30,0.5,881250951\n";
  const std::vector<std::string> forms{
      clean,
      "7\t30\t4.5\t881250949\n7\t10\t3\t881250950\n2\t30\t0.5\t881250951\n",
      "7::30::4.5::978300760\n7::10::3::978302109\n2::30::0.5::978301968",
      "user;item;rating\r\n7;30;4,5\r\n7;10;3\r\n2;30;0,5\r\n",
      "7;30;4,5\n7;10;3,0\n2;30;0,5\n",
      "7|30|4.5\r7|10|3\r2|30|.5\r",
      "  7   30 4.5\n  7   10 3 \n  2\t30 0.5\n",
      "7, 30, 4.5\n7, 10, +3\n2, 30, 5e-1\n",
      "7 30 4,5\n7 10 3,0\n2 30 0,5\n",
      "RATING,Item ID,when,User_Id\n4.5,30,May,7\n3,10,,7\n0.5,30,June,2\n",
      ",title,userId,movieId,rating\n0,\"Up, up\",7,30,4.5\n1,\"A \"\"B\"\"\nC\",7,10,3\n2,12\" pizza,2,30,0.5\n",
      "\xef\xbb\xbf\"user\",\"item\",\"rating\"\n\"7\",\"30\",\"4,5\"\n\"7\",\"10\",\"3\"\n\"2\",30,0.5\n",
      "\n\n7,30,4.5\n\n,,\n7,10,3\n \n2,30,0.5\n\n",
      "# exported 1,2,3\n% by hand\n7,30,4.5\n#1,1,1\n7,10,3\n2,30,0.5\n",
      "# item user rating\n30 7 4.5\n10 7 3\n30 2 0.5\n",
      "Film ratings, spring 2024\nExported,2024-05-01,\n\nuser,item,rating\n7,30,4.5\n7,10,3\n2,30,0.5\n",
      "Ratings export 2024\n7 30 4.5\n7 10 3\n2 30 0.5\n",
      "2024\nuser,item,rating\n7,30,4.5\n7,10,3\n2,30,0.5\n",
      "sep=;\nNutzer;Film;Note\n7;30;4,5\n7;10;3\n2;30;0,5\n",
      "User ratings of movies\n7 30 4.5 881\n7 10 3 882\n2 30 0.5 883\n",
      "# movie ratings by user\n7 30 4.5 881\n7 10 3 882\n2 30 0.5 883\n",
      "# Ratings that each user gave a movie\n7 30 4.5\n7 10 3\n2 30 0.5\n",
      "# movie ratings file\n7 30 4.5\n7 10 3\n2 30 0.5\n",
      "user,item,rating\n# item,user,rating\n7,30,4.5\n7,10,3\n2,30,0.5\n",
      "user,thing,rating\n# item,user,rating\n7,30,4.5\n7,10,3\n2,30,0.5\n",
      "# item,user,rating\n30,7,4.5,\n10,7,3,\n30,2,0.5,\n",
      "rating_id,user_id,movie_id,score\n1,7,30,4.5\n2,7,10,3\n3,2,30,0.5\n",
      "rating_id,user_id,movie_id,ratings\n1,7,30,4.5\n2,7,10,3\n3,2,30,0.5\n",
      "100 ratings\n7 30 4.5\n7 10 3\n2 30 0.5\n",
      comment_lines(400) + "7,30,4.5\n#1,1,1\n7,10,3\n2,30,0.5\n",
      "```csv\nuser,item,rating\n7,30,4.5\n7,10,3\n2,30,0.5\n```\n",
      "a,b,c\n7,30,4.5\n7,10,3\n2,30,0.5\n",
      "user,item,rating\n7,30,4.5,\n7,10,3,\n2,30,0.5,\n",
      "user,item,rating\n7,30,4.5\nuser,item,rating\n7,10,3\n2,30,0.5\n",
      "Zo\xe9 B,The Third Man,4.5\nZo\xe9 B,M,3\n#fan,The\xc2\xa0Third Man,0.5\n",
      "0,99999999999999999999999,4.5\n0,99999999999999999999998,3\n18446744073709551616,99999999999999999999999,0.5\n",
      "\xff\xfe" + widened(clean, 2, false),
      "\xfe\xff" + widened(clean, 2, true),
      "Zo\xe9,\x93Up\x94,4.5\r\nZo\xe9,\x91Up\x92,3\r\nZo\xeb,\x93Up\x94,0.5\r\n",
      "2\n3\n7\t30\t4.5\n7\t10\t3\n2\t30\t0.5\n",
      "2 2\n7,30,4.5\n7,10,3\n2,30,0.5\n",
      "2 30 3\n7 30 4.5 881\n7 10 3 882\n2 30 0.5 883\n",
      "%%MatrixMarket matrix coordinate real general\n%\n9 40 3\n7 30 4.5\n7 10 3\n2 30 0.5\n",
      std::string("\xff\xfe\0\0", 4) + widened(clean, 4, false),
  };
  for (const std::string& form : forms) {
    CAPTURE(form);
    CHECK_NOTHROW(CHECK(numbered(parse(form)) == "0 0 4.5; 0 1 3; 1 0 0.5; "));
  }
}

TEST_CASE("ids keep their text, and assumptions are reported") {
  CHECK(parse("Zo\xe9,1,2\n").user_ids[0] == "Zo\xc3\xa9");
  CHECK(parse("\xef\xbb\xbfZo\xe9,1,2\n").user_ids[0] == "Zo\\xE9");
  CHECK(parse("Zo\xc3\xa9,1,2\n").user_ids[0] == "Zo\xc3\xa9");
  CHECK(parse("\xff\xfe\x3d\xd8\x01\xde" + widened(",1,2\n", 2, false)).user_ids[0] == "\xf0\x9f\x98\x81");
  CHECK(parse("user,item,rating\n1,2,3\n").notes.empty());
  CHECK(parse("user,thing,rating\n1,2,3\n").notes.at(0) == "took the column \"thing\" for the item");
  CHECK(parse("Title\n1,2,3\n").notes.at(0) == "passed over 1 line of text above line 2");
  CHECK(parse("1,2,3\n").notes.empty());
  CHECK(parse("1,2,3,4\n").notes.at(0).find("the item and the rating, and left column 4;") != std::string::npos);
  CHECK(parse("1,2,3,4,5,6\n").notes.at(0).find("and left columns 4 to 6;") != std::string::npos);
  CHECK(parse("1\n1,2,3\n").notes.at(1) == "passed over line 1, which holds a count");
}

TEST_CASE("a character is decoded across the reader's chunks") {
  std::string utf8;
  std::string utf16 = "\xff\xfe";
  for (int i = 0; i < 100'000; ++i) {
    utf8 += "\xf0\x9f\x98\x81,1,2\r\n ";
    utf16 += "\x3d\xd8\x01\xde" + widened(",1,2\n", 2, false);
  }
  for (const std::string& text : {utf8, utf16}) {
    const embedding::ratings all = parse(text);
    CHECK(embedding::concat(all.rows.size(), " ", all.users, " ", all.items) == "100000 1 1");
  }
}

TEST_CASE("a first row that counts the users, the items and the ratings is no rating") {
  std::string rows;
  for (int i = 0; i < 20; ++i) rows += embedding::concat(i % 4 + 1, " ", i % 5 + 1, " ", i % 3, "\n");
  const embedding::ratings all = parse("4 5 20\n" + rows);
  CHECK(numbered(all) == numbered(parse(rows)));
  CHECK(all.notes.at(0) == "passed over line 1, which holds counts");
  CHECK(parse("4 5 19\n" + rows).rows.size() == 21);
}

TEST_CASE("rows that cannot be read are skipped and counted if the user asks") {
  const std::string text = "user,isbn,rating\n1,0X,5\n9,9.78E+12,7\n2,0X,n/a\n2,\n2,77,3\n";
  CHECK_THROWS_WITH(parse(text), Contains("export the column as text, or pass --skip-bad-rows"));
  const embedding::ratings all = parse(text, embedding::bad_rows::skip);
  CHECK(numbered(all) == "0 0 5; 1 1 3; ");
  CHECK(all.notes.at(0).find("skipped 3 rows that could not be read; line 3 has the item 9.78E+12") == 0);
  CHECK_THROWS_WITH(parse("user,item,rating\n1,2,x\n", embedding::bad_rows::skip),
                    Contains("no ratings that can be read"));
}

TEST_CASE("tables that hold no ratings are named") {
  for (const std::string pairs :
       {"1,2\n3,4\n", "user_id\tbook_id\n1\t10\n2\t11\n", "1 2\n1 3\n", "ann;The Third Man\nbob;Up and Away\n"}) {
    CAPTURE(pairs);
    CHECK_THROWS_WITH(parse(pairs), Contains("has only two columns"));
  }
  for (const std::string lists :
       {"0 5 6 7\n1 5 8\n2 6 7 9 4\n3 1\n", "user,items\n1,\"[5, 6]\"\n2,\"[7]\"\n3,\"[1, 2, 3]\"\n"}) {
    CAPTURE(lists);
    CHECK_THROWS_WITH(parse(lists), Contains("a list of items for each user"));
    CHECK_THROWS_WITH(parse(lists, embedding::bad_rows::skip), Contains("a list of items for each user"));
  }
}

TEST_CASE("a row that cannot be read is an error with its line") {
  const std::string good = "1,2,3\n4,5,1\n";
  CHECK_THROWS_WITH(parse(good + "\n1,2,NaN\n"), Contains("line 4 has the rating \"NaN\""));
  CHECK_THROWS_WITH(parse("1,2,x\n" + good), Contains("line 1 has the rating \"x\""));
  CHECK_THROWS_WITH(parse("u1,m2,x\nu1,m3,4\nu2,m3,4\n"), Contains("line 1 has the rating \"x\""));
  CHECK_THROWS_WITH(parse("1,2\n" + good), Contains("line 1 has 2 fields where 3"));
  CHECK_THROWS_WITH(parse(good + "1,2,3,5\n"), Contains("line 3 has 4 fields where 3"));
  CHECK_THROWS_WITH(parse(good + ",2,3\n"), Contains("line 3 has no user"));
  CHECK_THROWS_WITH(parse(good + "1,\"2,3\n" + good), Contains("line 3 opens a quote"));
  CHECK_THROWS_WITH(parse(good + "1.23E+17,2,3\n"), Contains("line 3 has the user 1.23E+17, which a spreadsheet"));
  CHECK_THROWS_WITH(parse("1,2,881250949,4\n"), Contains("name the columns"));
  CHECK_THROWS_WITH(parse("user,item,timestamp\n" + good), Contains("line 1 names no rating column"));
  CHECK_THROWS_WITH(parse("user,item,rating,Rating\n1,2,3,4\n"), Contains("two rating columns"));
}

TEST_CASE("a stray quote does not swallow the rows after it") {
  CHECK_THROWS_WITH(parse("user\titem\trating\treview\n1\t2\t3\t\"Best\n4\t5\t1\tfine\n6\t7\t2\ta \"classic\" one\n"),
                    Contains("line 2 opens a quote that runs on to the middle of a field in line 4"));
}

TEST_CASE("a damaged first row is not passed over as a title") {
  for (const std::string first : {"7;8;3", "7 8 3", ",31,", "#N/A,5,3", "NULL,5,"}) {
    CAPTURE(first);
    CHECK_THROWS_WITH(parse(first + "\n1,2,3\n4,5,1\n6,5,2\n"), Contains("line 1 has"));
  }
  for (const std::string first : {"alice,Heat,N/A", "alice,Heat,", "bob,Heat,five", "alice;Heat;3", "#N/A,Up,3"}) {
    CAPTURE(first);
    CHECK_THROWS_WITH(parse(first + "\nbob,Up,3\neve,Up,1\neve,Jaws,2\n"), Contains("line 1 has"));
  }
}

TEST_CASE("columns are not guessed") {
  CHECK_THROWS_WITH(parse("reviewId,author,thing,note\n9,1,2,3\n"),
                    Contains("line 1 names 4 columns, and none is known"));
  CHECK_THROWS_WITH(parse("user,item,rating_id\n1,2,3\n"), Contains("line 1 names no rating column"));
  CHECK_THROWS_WITH(parse("Movie ratings export\n1 2 3\n4 5 1\n"), Contains("start a title with #"));
}

TEST_CASE("what is not a file of ratings is refused") {
  CHECK_THROWS_WITH(parse(""), Contains("is empty"));
  CHECK_THROWS_WITH(parse("user,item,rating\n"), Contains("holds no ratings"));
  CHECK_THROWS_WITH(parse("one\ntwo\n"), Contains("are not rows of"));
  CHECK_THROWS_WITH(parse("1" + std::string(2000, ',') + "1\n"), Contains("the limit of 1000 columns"));
  CHECK_THROWS_WITH(parse(widened("1,2,3\n", 2, false)), Contains("UTF-16 with no byte order mark"));
  CHECK_THROWS_WITH(parse(comment_lines(10000) + "1,2,3\n"), Contains("limit of 10000 lines"));
  CHECK_THROWS_WITH(parse("PK\3\4...."), Contains("zip archive"));
  CHECK_THROWS_WITH(parse(std::string("1,2,3\n\0\0\0", 9)), Contains("line 2 holds a zero byte"));
  CHECK_THROWS_WITH(parse("1,2,3\n" + std::string(70000, '7')), Contains("line 2 is longer than the limit of 65536"));
  const test::scratch_folder folder;
  CHECK_THROWS_WITH(embedding::read_ratings(folder / "none"), Contains("cannot be opened"));
  CHECK_THROWS_WITH(embedding::read_ratings(folder.path()), Contains("is a folder with no"));
  test::write_file(folder / "u.data", "1,2,3\n");
  std::filesystem::resize_file(folder / "u.data", embedding::max_file_bytes + 1);
  CHECK_THROWS_WITH(embedding::read_ratings(folder.path()), Contains("limit of 16 GiB"));
}

TEST_CASE("a long gzipped file is read across its chunks, unless it is cut short") {
  const test::scratch_folder folder;
  gzFile file = gzopen((folder / "r.gz").c_str(), "wb");
  for (int i = 0; i < 40000; ++i) gzprintf(file, "%d,%d,%d\r\n", i % 1001, i % 37, i % 5);
  gzclose(file);
  const embedding::ratings all = embedding::read_ratings(folder / "r.gz");
  CHECK(embedding::concat(all.rows.size(), " ", all.users, " ", all.items, " ", all.mean()) == "40000 1001 37 2");
  std::filesystem::resize_file(folder / "r.gz", 2000);
  CHECK_THROWS_WITH(embedding::read_ratings(folder / "r.gz"), Contains("cut short"));
}

TEST_CASE("a gzip bomb is refused") {
  const test::scratch_folder folder;
  std::string rows;
  while (rows.size() < 1'000'000) rows += "1,1,1," + std::string(999, 'x') + "\n";
  gzFile file = gzopen((folder / "r.gz").c_str(), "wb");
  for (int i = 0; i < 40; ++i) gzputs(file, rows.c_str());
  gzclose(file);
  CHECK_THROWS_WITH(embedding::read_ratings(folder / "r.gz"), Contains("the limit of 200 times its size"));
}

}  // namespace embedding_test
