# Lays out bench/run's comparisons. Fields, tab-separated: work, seconds, peer, peer's seconds, speed-up, target, met,
# and for an all-reduce where the cores were. Memory stands in the place of time, with its unit.

function duration(seconds) {
  if (seconds == "" || seconds ~ /MiB/) return seconds
  if (seconds < 1e-6) return sprintf("%.1f ns", seconds * 1e9)
  if (seconds < 1e-3) return sprintf("%.2f us", seconds * 1e6)
  return seconds < 1 ? sprintf("%.2f ms", seconds * 1e3) : sprintf("%.2f s ", seconds)
}

BEGIN {
  FS = "\t"
  row = "%-46s %10s  %-20s %10s %9s %7s %s\n"
  printf row, "work", "lockstep", "peer", "its time", "speed-up", "target", ""
}

{
  verdict = $7 == "" ? "" : $7 == "true" ? "met" : "MISSED"
  if ($8 == "mixed") {
    verdict = verdict " *"
    any_mixed = 1
  }
  printf row, $1, duration($2), $3, duration($4), $5 == "" ? "" : sprintf("%.2f", $5), $6, verdict
}

END {
  if (any_mixed) print "* The cores moved, and no placing of them was seen by all. More rounds make that less likely."
}
