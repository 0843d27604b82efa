sed -i /^slurm:/d /etc/passwd /etc/group
echo slurm:x:64030:64030::/: >>/etc/passwd; echo slurm:x:64030: >>/etc/group
volume() {  # As kubelet makes it.
    mkdir -p "$1/..1"; mv *.conf "$1/..1"; ln -s ..1 "$1/..data"; ln -s ..data/gpuleash.conf "$1"; chmod 777 "$1"
}
read_only() { mount --bind "$1" /etc/slurm; mount -o remount,bind,ro /etc/slurm; }
cd /etc/slurm
