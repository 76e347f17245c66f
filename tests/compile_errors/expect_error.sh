#!/usr/bin/env bash
# expect_error.sh MESSAGE COMMAND...: passes if the command fails with one error, and that error holds the message.
message=$1
shift
if output=$(LC_ALL=C "$@" 2>&1); then
  echo "it compiled"
  exit 1
fi
echo "$output"
errors=$(grep 'error: ' <<<"$output")
[[ $errors == *"$message"* && $errors != *$'\n'* ]]
