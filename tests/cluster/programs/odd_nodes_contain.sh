#!/bin/sh -e
# As enroot does, bind a file into a root of its own. As pyxis does, remove that root when the task ends.
file=$1; shift
mkdir -p root/dev; touch root/dev/nvidia0
unshare -Urm sh -ec 'mount --bind $0 root/dev/nvidia0; hold leak --gpu ..$PWD/root/dev/nvidia0 "$@"' "$file" "$@"
rm -rf root
