# Makes the guest a node. /mnt is a folder of the host's, which guest.py has filled.
set -ex
. /mnt/settings
export PATH=/usr/local/bin:/usr/sbin:/usr/bin GOGC=400

mount -t cgroup2 none /sys/fs/cgroup
mkdir -p "$SHARED"
mount -t 9p shared "$SHARED"
mount --make-rshared /
modprobe -a virtio_net overlay br_netfilter nf_conntrack

hostname vm-node
echo '127.0.0.1 localhost vm-node' > /etc/hosts
: > /etc/resolv.conf
ip link set lo up
ip link set eth0 up
ip address add "$ADDRESS/24" dev eth0
ip route add default via "$HOST"
echo 1 > /proc/sys/net/ipv4/ip_forward

containerd --config /mnt/containerd.toml > /mnt/containerd.log 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
ctr --namespace k8s.io images import /mnt/images.tar
# Each image's one layer names the disk that has its files.
for name in /var/lib/containerd/*.overlayfs/snapshots/*/fs/disk; do
  mount -o ro "LABEL=$(cat "$name")" "${name%/disk}"
done

kube-proxy --kubeconfig /mnt/kubeconfig --cluster-cidr "$PODS" > /mnt/kube-proxy.log 2>&1 &
# Its garbage collector takes a container that is slow to start for the newest dead one.
exec kubelet --kubeconfig /mnt/kubeconfig --config /mnt/kubelet.json --node-ip "$ADDRESS" \
  --minimum-container-ttl-duration 1h --housekeeping-interval 1m > /mnt/kubelet.log 2>&1
