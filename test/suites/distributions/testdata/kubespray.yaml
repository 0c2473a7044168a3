# A kubespray node with its defaults, and the settings of its hardening guide.
# Sources: roles/kubernetes/node, roles/kubernetes/control-plane/defaults and docs/operations/hardening.md in
# github.com/kubernetes-sigs/kubespray, at 46dbdd39.
kubelet:
- --v=2
- --node-ip=172.30.0.11
- --hostname-override=node1
- --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf
- --config=/etc/kubernetes/kubelet-config.yaml
- --kubeconfig=/etc/kubernetes/kubelet.conf
- --runtime-cgroups=/system.slice/containerd.service
- --volume-plugin-dir=/usr/libexec/kubernetes/kubelet-plugins/volume/exec
kubeProxy: [--config=/var/lib/kube-proxy/kubespray.conf, "--hostname-override=$(NODE_NAME)"]
files:
  /etc/kubernetes/kubelet-config.yaml: |
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    address: "172.30.0.11"
    readOnlyPort: 0
    healthzBindAddress: "127.0.0.1"
    healthzPort: 10248
    authentication: {anonymous: {enabled: false}, webhook: {enabled: True}, x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}}
    authorization: {mode: Webhook}
    rotateCertificates: true
    serverTLSBootstrap: true
    featureGates: {RotateKubeletServerCertificate: true}
    containerRuntimeEndpoint : unix:///var/run/containerd/containerd.sock
    containerLogMaxFiles: 5
    containerLogMaxSize: 10Mi
    maxParallelImagePulls: 1
    cgroupDriver: systemd
    kubeletCgroups: /system.slice/kubelet.service
    kubeReserved: {cpu: "100m", memory: "256Mi", ephemeral-storage: "500Mi", pid: "1000"}
    systemReserved: {cpu: "500m", memory: "512Mi", ephemeral-storage: "500Mi", pid: "1000"}
    maxPods: 110
    podPidsLimit: -1
    failSwapOn: True
    protectKernelDefaults: true
    seccompDefault: True
    clusterDNS: [10.96.0.10]
    clusterDomain: cluster.local
    resolvConf: "/etc/resolv.conf"
    makeIPTablesUtilChains: True
    staticPodPath: /etc/kubernetes/manifests
    nodeStatusUpdateFrequency: "10s"
    eventRecordQPS: 1
    streamingConnectionIdleTimeout: 5m
    shutdownGracePeriod: 60s
    shutdownGracePeriodCriticalPods: 20s
  /var/lib/kube-proxy/kubespray.conf: |
    apiVersion: kubeproxy.config.k8s.io/v1alpha1
    kind: KubeProxyConfiguration
    mode: ipvs
    bindAddress: 0.0.0.0
    healthzBindAddress: 0.0.0.0:10256
    metricsBindAddress: 127.0.0.1:10249
    clientConnection: {kubeconfig: /var/lib/kube-proxy/kubeconfig.conf, contentType: application/vnd.kubernetes.protobuf, qps: 5, burst: 10}
    clusterCIDR: 10.244.0.0/16
    configSyncPeriod: 15m0s
    conntrack: {maxPerCore: 32768, min: 131072, tcpCloseWaitTimeout: 1h0m0s, tcpEstablishedTimeout: 24h0m0s}
    iptables: {masqueradeAll: false, masqueradeBit: 14, minSyncPeriod: 0s, syncPeriod: 30s}
    ipvs: {scheduler: rr, strictARP: false, excludeCIDRs: [], minSyncPeriod: 0s, syncPeriod: 30s, tcpTimeout: 0s, tcpFinTimeout: 0s, udpTimeout: 0s}
    nodePortAddresses: []
    oomScoreAdj: -999
    portRange: ""
checks:
- {inPod: "grep ^Seccomp: /proc/self/status | xargs", want: "Seccomp: 2"}
- {onNode: "grep -qs :/system.slice/kubelet.service /proc/[0-9]*/cgroup && echo moved", want: moved}
