# An RKE2 agent with the profile cis. It has a folder of drop-ins, and no main file.
# Sources: pkg/executor/staticpod and pkg/cli/cmds in github.com/rancher/rke2, at 6ce1a801, and pkg/daemons/agent in
# github.com/k3s-io/k3s, which it builds on.
kubelet:
- --volume-plugin-dir=/var/lib/kubelet/volumeplugins
- --file-check-frequency=5s
- --sync-frequency=30s
- --cloud-provider=external
- --config-dir=/var/lib/rancher/rke2/agent/etc/kubelet.conf.d
- --containerd=/run/k3s/containerd/containerd.sock
- --hostname-override=node1
- --kubeconfig=/etc/kubernetes/kubelet.conf
- --node-ip=172.30.0.11
- --node-labels=
- --read-only-port=0
kubeProxy:
- --cluster-cidr=10.244.0.0/16
- --conntrack-max-per-core=0
- --conntrack-tcp-timeout-close-wait=0s
- --conntrack-tcp-timeout-established=0s
- --healthz-bind-address=127.0.0.1
- --hostname-override=node1
- --kubeconfig=/var/lib/rancher/rke2/agent/kubeproxy.kubeconfig
- --proxy-mode=iptables
files:
  /var/lib/rancher/rke2/agent/etc/kubelet.conf.d/00-rke2-defaults.conf: |
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    address: 0.0.0.0
    healthzBindAddress: 127.0.0.1
    tlsCertFile: /etc/kubernetes/pki/serving.crt
    tlsPrivateKeyFile: /etc/kubernetes/pki/serving.key
    authentication: {anonymous: {enabled: false}, webhook: {enabled: true, cacheTTL: 2m0s}, x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}}
    authorization: {mode: Webhook, webhook: {cacheAuthorizedTTL: 5m0s, cacheUnauthorizedTTL: 30s}}
    containerRuntimeEndpoint: unix:///run/k3s/containerd/containerd.sock
    serializeImagePulls: false
    cgroupDriver: systemd
    failSwapOn: false
    protectKernelDefaults: true
    evictionHard: {imagefs.available: 5%, nodefs.available: 5%}
    evictionMinimumReclaim: {imagefs.available: 10%, nodefs.available: 10%}
    evictionPressureTransitionPeriod: 5m0s
    clusterDNS: [10.96.0.10]
    clusterDomain: cluster.local
    resolvConf: /etc/resolv.conf
    staticPodPath: /var/lib/rancher/rke2/agent/pod-manifests
    logging: {format: text, flushFrequency: 5s, verbosity: 0}
    cpuManagerReconcilePeriod: 10s
    fileCheckFrequency: 20s
    httpCheckFrequency: 20s
    imageMinimumGCAge: 2m0s
    nodeStatusReportFrequency: 5m0s
    nodeStatusUpdateFrequency: 10s
    runtimeRequestTimeout: 2m0s
    streamingConnectionIdleTimeout: 4h0m0s
    syncFrequency: 1m0s
    volumeStatsAggPeriod: 1m0s
warnings:
  no --config: the drop-in and the flags set all three
checks:
- {onNode: "grep -c ' 0100007F:2810 0*:0000 0A' /proc/net/tcp", want: "1"} # the proxy's health port, 10256, is on loopback
