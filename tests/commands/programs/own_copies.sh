set -e; trap 'kill $(jobs -p) 2>/dev/null && wait || true' EXIT
places="/etc/slurm /etc/security /etc/systemd/system /etc/cron.d /dev $P"
mount -t tmpfs -o mode=755 lab /tmp; mkdir -p $places; mount --bind -o X-mount.mkdir /run/munge /tmp/run/munge
for place in $places; do mkdir -p /tmp$place; cp -ax $place/. /tmp$place; mount --bind /tmp$place $place; done
mount --rbind /tmp/run /run
