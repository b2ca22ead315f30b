#!/usr/bin/env bash
# Formats one blank device as XFS and mounts it. Run it from a node's start-up script, before the kubelet:
#
#   prepare-nvme.sh /dev/nvme1n1 /mnt/nvme
#
# A device with any other contents is not modified. For several disks, pass their RAID or LVM device.
set -euo pipefail
(($# == 2)) || { echo "usage: $0 DEVICE MOUNT_POINT" >&2 && exit 2; }
device=$1 mount_point=$2 label=statestore
exit_with_error() { echo "$device was not modified: $1" >&2 && exit 1; }

[[ -b $device ]] || exit_with_error "not a block device"
signatures=$(wipefs --noheadings --output TYPE,LABEL -- "$device" | xargs)
case $signatures in
  "") mkfs.xfs -q -L $label -- "$device" ;;
  # This script formatted the device before a reboot.
  "xfs $label") ;;
  *) exit_with_error "found existing signatures: $signatures" ;;
esac
mkdir -p -- "$mount_point"
mountpoint -q -- "$mount_point" || mount -o noatime -- "$device" "$mount_point"
