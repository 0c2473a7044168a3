# A GKE node on Container-Optimized OS, of 1.34. Its files under /home/kubernetes are under /opt/kubernetes here.
# Sources: cluster/gce in github.com/kubernetes/kubernetes, at v1.37.2. GKE's own scripts are not public, so the flags
# that it adds are those of a node as github.com/imroc/kubernetes-guide lists them.
kubelet:
- --v=2
- --cloud-provider=external
- --experimental-mounter-path=/opt/kubernetes/containerized_mounter/mounter
- --cert-dir=/var/lib/kubelet/pki/
- --kubeconfig=/etc/kubernetes/kubelet.conf
- --image-credential-provider-config=/etc/srv/kubernetes/cri_auth_config.yaml
- --image-credential-provider-bin-dir=/opt/kubernetes/bin
- --max-pods=110
- --node-labels=cloud.google.com/gke-nodepool=default-pool,cloud.google.com/gke-os-distribution=cos
- --volume-plugin-dir=/opt/kubernetes/flexvolume
- --node-status-max-images=25
- --container-runtime-endpoint=unix:///run/containerd/containerd.sock
- --runtime-cgroups=/system.slice/containerd.service
- --registry-qps=10
- --registry-burst=20
- --config=/opt/kubernetes/kubelet-config.yaml
- --cgroup-driver=systemd
- "--pod-sysctls=net.core.somaxconn=1024,net.ipv4.conf.all.accept_redirects=0,net.ipv4.conf.all.route_localnet=1,net.ipv4.ip_forward=1,\
  net.ipv4.tcp_keepalive_time=300,net.ipv4.tcp_rmem=4096 87380 6291456,net.ipv6.conf.all.disable_ipv6=1,\
  net.netfilter.nf_conntrack_tcp_be_liberal=1"
- --version=v1.34.0-gke.1662000
kubeProxy:
- --master=https://172.30.0.1:6443
- --kubeconfig=/var/lib/kube-proxy/kubeconfig
- --cluster-cidr=10.244.0.0/16
- --oom-score-adj=-998
- --v=2
- --feature-gates=RotateKubeletServerCertificate=true,ExecProbeTimeout=false
- --proxy-mode=iptables
- --iptables-sync-period=1m
- --iptables-min-sync-period=10s
- --detect-local-mode=NodeCIDR
files:
  /opt/kubernetes/kubelet-config.yaml: |
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    authentication: {x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}}
    readOnlyPort: 10255
    enableDebuggingHandlers: true
    cgroupRoot: /
    clusterDNS: [10.96.0.10]
    clusterDomain: cluster.local
    hairpinMode: hairpin-veth
    staticPodPath: /etc/kubernetes/manifests
    evictionHard: {memory.available: 250Mi, nodefs.available: 10%, nodefs.inodesFree: 5%}
    featureGates: {RotateKubeletServerCertificate: true, ExecProbeTimeout: false}
  /etc/srv/kubernetes/cri_auth_config.yaml: |
    apiVersion: kubelet.config.k8s.io/v1
    kind: CredentialProviderConfig
    providers:
    - name: auth-provider-gcp
      apiVersion: credentialprovider.kubelet.k8s.io/v1
      matchImages: [container.cloud.google.com, gcr.io, "*.gcr.io", "*.pkg.dev"]
      defaultCacheDuration: 1m
      args: [get-credentials, --v=3]
  /opt/kubernetes/bin/auth-provider-gcp: "#!/bin/false\n"
warnings:
  # github.com/kubernetes/kubernetes/pull/97936 says since when.
  --experimental-mounter-path: it serves only nfs volumes, and Container-Optimized OS has its own mount.nfs
  minSyncPeriod: rules change sooner
checks:
- {inPod: "cat /proc/sys/net/core/somaxconn /proc/sys/net/ipv4/tcp_rmem | xargs", want: 1024 4096 87380 6291456}
- {ofNode: "{.status.nodeInfo.kubeletVersion}", want: v1.34.0-gke.1662000}
- {onNode: "grep -c ':280F 0*:0000 0A' /proc/net/tcp6", want: "1"} # it listens on 10255
