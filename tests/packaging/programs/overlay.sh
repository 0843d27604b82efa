set -e
for top in /usr /opt /var/lib /var/cache; do
    mkdir -p /run/layers$top/upper /run/layers$top/work
    mount -t overlay -o lowerdir=$top,upperdir=/run/layers$top/upper,workdir=/run/layers$top/work lab $top
done
mount -t tmpfs -o mode=700 lab /root
# Reading apt's lists and indexing the manual would cost more than all else in a package's install.
mount -t tmpfs lab /var/lib/apt/lists
rm -f /var/lib/man-db/auto-update
