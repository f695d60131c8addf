#!/bin/sh
# PID 1 of the lab guest. It runs /lab/command and leaves the exit status in /lab/status.
export PATH=/lab/bin:/usr/sbin:/usr/bin:/sbin:/bin
(
  set -e
  mount -t proc proc /proc
  mount -t sysfs sysfs /sys
  mountpoint -q /dev || mount -t devtmpfs devtmpfs /dev
  mkdir -p /dev/pts /dev/shm
  mount -t devpts devpts /dev/pts
  mount -t tmpfs tmpfs /dev/shm
  mount -t tmpfs tmpfs /run
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  # Commands run in a cgroup of their own, as a service would.
  echo +memory +cpu +pids >/sys/fs/cgroup/cgroup.subtree_control
  mkdir /sys/fs/cgroup/lab
  echo 0 >/sys/fs/cgroup/lab/cgroup.procs
  ln -s /proc/self/fd /dev/fd
  stty -onlcr
  echo /lab/bin/modprobe >/proc/sys/kernel/modprobe
  # An idle guest of KVM would otherwise spin.
  modprobe kvm halt_poll_ns=0
  modprobe -a virtio_blk loop ublk_drv kvm-amd tun
  mount -o nobarrier /dev/vda /scratch
  ip link set lo up
  ulimit -n 65536
  set +e
  sh /lab/command
  echo $? >/lab/status
)
# A reset ends QEMU at once, and nothing here is worth syncing.
echo 1 >/proc/sys/kernel/printk
echo b >/proc/sysrq-trigger
