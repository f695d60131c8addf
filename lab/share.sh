#!/bin/sh
# share.sh ROOT SOCKET VIRTIOFSD DIRECTORY...
# Serves ROOT to the guest, with each DIRECTORY at its own path and read-only. It runs in a mount namespace of its own.
set -e
root=$1 socket=$2 virtiofsd=$3
shift 3
for directory; do
  mkdir -p "$root$directory"
  mount --bind -o ro,nodev "$directory" "$root$directory"
done
# QEMU's own virtiofsd locks a file here that is named after the socket, so two labs would clash.
mount --mkdir -t tmpfs tmpfs /run/virtiofsd
exec "$virtiofsd" --socket-path="$socket" -o source="$root" -o cache=always -o log_level=err
