mount -t tmpfs -o mode=755 lab /run
mount -t tmpfs -o mode=755 lab /var/log
mount -t tmpfs -o mode=1777 lab /tmp
mkdir -p /run/etc/upper /run/etc/work
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work lab /run/etc ||
    cp -a /etc/. /run/etc
rm -f /run/etc/hosts /run/etc/resolv.conf; cat /etc/resolv.conf >/run/etc/resolv.conf || true
mount --bind /run/etc /etc
mount -t tmpfs -o X-mount.mkdir,mode=755 lab /etc/slurm
mount -t tmpfs -o mode=755 lab /dev
mount -t devpts -o X-mount.mkdir,newinstance,ptmxmode=666,mode=620,gid=5 lab /dev/pts
echo "$NAME" >/proc/sys/kernel/hostname
printf '127.0.0.1 localhost node1\n127.0.0.2 node2\n' >/etc/hosts
for account in $ACCOUNTS; do
    echo "${account%:*}:x:${account#*:}:${account#*:}::$HOME:/bin/bash" >>/etc/passwd
    echo "${account%:*}:x:${account#*:}:" >>/etc/group
    echo "${account%:*}:*:19000::::::" >>/etc/shadow
done
ip -batch - <<<$'link set lo up\naddr replace 127.0.0.2/8 dev lo'  # With 127.0.0.1 alone, Slurm's name look-ups fail.
cd /; echo ready; exec cat
