# Draws the all-reduce rows of bench/run's comparisons as bars of speed-up over the best MPI at each size:
#   jq -rs -f bench/plot.jq build/bench/comparisons.jsonl >docs/all-reduce.svg

def text($x; $y; $anchor): "<text x='\($x)' y='\($y)' text-anchor='\($anchor)'>\(.)</text>";
def box($x; $y; $width; $height): "<rect x='\($x)' y='\($y)' width='\($width)' height='\($height)' fill='\(.)'/>";
def colour: if endswith("library") then "#1f6fb2" else "#e08a1e" end;

map(select(.peer == "the best MPI" and .bytes and (.read | not)))
| (200 / (map(.speed_up) | max)) as $unit
| "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 680 310' font-family='sans-serif' font-size='13'>",
  ("white" | box(0; 0; 680; 310)),
  ("All-reduce on two ranks: times as fast as the best MPI" | text(20; 22; "start")),
  ("caller" | colour | box(400; 11; 12; 12)), ("caller's memory" | text(416; 22; "start")),
  ("library" | colour | box(535; 11; 12; 12)), ("library's memory" | text(551; 22; "start")),
  (to_entries[]
   | (30 + (.key / 2 | floor) * 96 + .key % 2 * 38) as $x
   | (.value.speed_up * $unit | round) as $height
   | (.value.work | colour | box($x; 275 - $height; 36; $height)),
     (.value.speed_up * 10 | round / 10 | text($x + 18; 270 - $height; "middle")),
     (select(.key % 2 == 1) | .value.size | text($x; 295; "middle"))),
  ("#333" | box(20; 275 - ($unit | round); 585; 1)), ("best MPI" | text(610; 279 - ($unit | round); "start")),
  "</svg>"
