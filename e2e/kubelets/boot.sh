#!/usr/bin/env bash
# The first process of a machine.Machine, already in its namespaces: boot.sh NAME FOLDER CGROUP_HIERARCHY...
set -euo pipefail
[ $$ = 1 ] || { echo "boot.sh must run in namespaces of its own" >&2; exit 1; }
name=$1 folder=$2
shift 2

echo "$name" > /proc/sys/kernel/hostname
ip link set lo up
mount -t tmpfs tmpfs /run
for private in /var/lib /var/log; do
  mkdir -p "$folder$private"
  mount --bind "$folder$private" "$private"
done

# A /sys that shows this network, and only the cgroups below this machine's.
mkdir /run/sys
mount -t sysfs -o ro sysfs /run/sys
umount --recursive --lazy /sys
mount --move /run/sys /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
for hierarchy; do
  place=/sys/fs/cgroup/${hierarchy#name=}
  mkdir "$place"
  mount -t cgroup -o "${hierarchy/name=/none,name=}" cgroup "$place"
done

# Only the network's sysctls are this machine's own, so the rest are read-only. A kubelet insists on six of them, and
# is shown plain files that say what it wants.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
while read -r sysctl value; do
  echo "$value" > "/run/${sysctl##*/}"
  mount --bind "/run/${sysctl##*/}" "/proc/sys/$sysctl"
done <<'END'
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
END
echo 1 > /proc/sys/net/ipv4/ip_forward
mount --make-rshared /

echo booted
# While the shell waits for the end of its input, it reaps the containers' orphans.
cat > /dev/null
exit
