# A Talos worker. Talos serves the static pods of its machine configuration on the node's loopback.
# Sources: internal/app/machined/pkg/controllers/k8s and pkg/machinery/constants in github.com/siderolabs/talos, at ad882317.
kubelet:
- --config=/etc/kubernetes/kubelet.yaml
- --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubeconfig
- --kubeconfig=/etc/kubernetes/kubelet.conf
- --cert-dir=/var/lib/kubelet/pki
- --hostname-override=node1
- --node-ip=172.30.0.11
kubeProxy:
- --cluster-cidr=10.244.0.0/16
- --conntrack-max-per-core=0
- --hostname-override=$(NODE_NAME)
- --kubeconfig=/etc/kubernetes/kubeconfig
- --proxy-mode=nftables
files:
  /run/system/resolved/resolv.conf: "nameserver 127.0.0.1\n"
  # Talos writes the whole type, so unset durations and the logging options appear as zeros.
  /etc/kubernetes/kubelet.yaml: |
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    address: 0.0.0.0
    port: 10250
    tlsMinVersion: VersionTLS13
    authentication: {anonymous: {enabled: false}, webhook: {enabled: true, cacheTTL: 0s}, x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}}
    authorization: {mode: Webhook, webhook: {cacheAuthorizedTTL: 0s, cacheUnauthorizedTTL: 0s}}
    rotateCertificates: true
    containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
    serializeImagePulls: false
    seccompDefault: true
    cgroupRoot: /
    kubeletCgroups: /podruntime/kubelet
    systemCgroups: /system
    systemReserved: {cpu: 50m, memory: 384Mi, ephemeral-storage: 256Mi, pid: "100"}
    featureGates: {LocalStorageCapacityIsolationFSQuotaMonitoring: true}
    failSwapOn: false
    memorySwap: {}
    crashLoopBackOff: {}
    oomScoreAdj: -450
    protectKernelDefaults: true
    clusterDNS: [10.96.0.10]
    clusterDomain: cluster.local
    resolvConf: /run/system/resolved/resolv.conf
    staticPodURL: http://127.0.0.1:10280
    shutdownGracePeriod: 30s
    shutdownGracePeriodCriticalPods: 10s
    streamingConnectionIdleTimeout: 5m0s
    logging: {format: json, flushFrequency: 0, verbosity: 0, options: {json: {infoBufferSize: "0"}, text: {infoBufferSize: "0"}}}
    cpuManagerReconcilePeriod: 0s
    evictionPressureTransitionPeriod: 0s
    fileCheckFrequency: 0s
    httpCheckFrequency: 0s
    imageMaximumGCAge: 0s
    imageMinimumGCAge: 0s
    nodeStatusReportFrequency: 0s
    nodeStatusUpdateFrequency: 0s
    runtimeRequestTimeout: 0s
    syncFrequency: 0s
    volumeStatsAggPeriod: 0s
warnings:
  systemCgroups: Talos starts each of its processes in a cgroup, so none needs moving
  LocalStorageCapacityIsolationFSQuotaMonitoring: volumes are measured by a walk, and their limits hold
checks:
- {inPod: "grep ^Seccomp: /proc/self/status | xargs", want: "Seccomp: 2"}
- {onNode: "tail -n 1 /var/log/keelson.log | cut -c 1", want: "{"}
- {onNode: "ls /var/log/pods | grep -c _from-url-node1_", want: "1"}
