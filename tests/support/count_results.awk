# Reads Meson's testlog.json, which has a line per test. A doctest program counts as its cases, any other as one.

function field(name) {
  match($0, "\"" name "\": \"?[^\",]*")
  text = substr($0, RSTART + length(name) + 4, RLENGTH - length(name) - 4)
  sub(/^"/, "", text)
  return text
}

{
  result = field("result")
  good = result == "OK" || result == "EXPECTEDFAIL"
  cases[2] = good
  cases[3] = 0
  cases[4] = result == "SKIP"
  # The last summary is the program's own; earlier ones are its children's.
  for (rest = $0; result != "SKIP" && match(rest, /test cases:[ 0-9|]+passed[ 0-9|]+failed[ 0-9|]+skipped/); ) {
    summary = substr(rest, RSTART, RLENGTH)
    rest = substr(rest, RSTART + RLENGTH)
    sub(/^[^0-9]+/, "", summary)
    split(summary, cases, /[^0-9]+/)
  }
  # A crash, a timeout or a sanitizer's report fails a program whose cases all passed.
  if (!good && result != "SKIP" && cases[3] == 0) cases[3] = 1

  reason = match($0, /skipped: [^"\\]*/) && cases[4] > 0 ? "  (" substr($0, RSTART + 9, RLENGTH - 9) ")" : ""
  name = field("name")
  sub(/^.* \/ /, "", name)
  printf "%-36s %4d passed %3d failed %3d skipped %7.1f s%s\n", name, cases[2], cases[3], cases[4], field("duration"), reason
  passed += cases[2]
  failed += cases[3]
  skipped += cases[4]
}

END {
  printf "%d passed, %d failed, %d skipped\n", passed, failed, skipped
  exit failed > 0 || NR == 0
}
