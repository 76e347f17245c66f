#!/usr/bin/env bash
# Every relative link of the README and docs/ must lead to a file, and to a heading where it names one.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

# shellcheck disable=SC2016  # Markdown's backticks
prose_of() { sed -E '/^```/,/^```/d; s/`[^`]*`//g' "$1"; }

anchors_of() { sed -nE 's/^#+ //p' "$1" | tr 'A-Z ' 'a-z-' | tr -cd 'a-z0-9_\n-'; }

status=0 links=0
for page in README.md docs/*.md; do
  while IFS='#' read -r path anchor; do
    links=$((links + 1))
    target=$(dirname "$page")/${path:-$(basename "$page")}
    [[ -e $target ]] && { [[ -z $anchor ]] || grep -qxF -- "$anchor" <(anchors_of "$target"); } && continue
    echo "$page: the link to $path${anchor:+#$anchor} leads nowhere"
    status=1
  done < <(prose_of "$page" | grep -oP '\]\(\K[^):]+(?=\))')
done
echo "$links links"
((links > 0)) && exit "$status"
