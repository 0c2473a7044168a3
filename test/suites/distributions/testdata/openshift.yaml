# An OpenShift worker. OVN-Kubernetes serves its Services, so it has no kube-proxy.
# Sources: templates/worker/01-worker-kubelet, templates/common and pkg/controller/kubelet-config in
# github.com/openshift/machine-config-operator, at 7ff337a4. That passes every gate of the cluster; a few stand for them here.
kubelet:
- --config=/etc/kubernetes/openshift.conf
- --config-dir=/etc/openshift/kubelet.conf.d
- --bootstrap-kubeconfig=/etc/kubernetes/kubeconfig
- --kubeconfig=/etc/kubernetes/kubelet.conf
- --container-runtime-endpoint=/var/run/crio/crio.sock
- --runtime-cgroups=/system.slice/crio.service
- --node-labels=node-role.kubernetes.io/worker,node.openshift.io/os_id=rhel,
- --node-ip=0.0.0.0
- --minimum-container-ttl-duration=6m0s
- --volume-plugin-dir=/etc/kubernetes/kubelet-plugins/volume/exec
- --cloud-provider=
- --hostname-override=
- --provider-id=
- --v=2
# Upstream's API server does not let a node give itself that role.
existingNode: true
files:
  /etc/kubernetes/openshift.conf: |
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    authentication: {anonymous: {enabled: false}, x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}}
    rotateCertificates: true
    serverTLSBootstrap: true
    tlsMinVersion: VersionTLS12
    tlsCipherSuites: [TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256, TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256]
    enableSystemLogQuery: true
    kubeAPIQPS: 50
    kubeAPIBurst: 100
    nodeStatusUpdateFrequency: 10s
    nodeStatusReportFrequency: 5m
    cgroupDriver: systemd
    cgroupRoot: /
    systemCgroups: /system.slice
    systemReservedCgroup: /system.slice
    enforceNodeAllocatable: [pods, system-reserved-compressible]
    maxPods: 250
    podPidsLimit: 4096
    failSwapOn: false
    memorySwap: {swapBehavior: NoSwap}
    protectKernelDefaults: true
    containerLogMaxSize: 50Mi
    serializeImagePulls: false
    clusterDNS: [10.96.0.10]
    clusterDomain: cluster.local
    staticPodPath: /etc/kubernetes/manifests
    featureGates:
      AzureWorkloadIdentity: true
      BuildCSIVolumes: true
      OpenShiftPodSecurityAdmission: false
      ServiceAccountTokenNodeBinding: true
      ClientsAllowCBOR: false
      EventedPLEG: false
      MutableCSINodeAllocatableCount: true
      SELinuxMount: false
  /etc/openshift/kubelet.conf.d/20-auto-sizing.conf: |
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    systemReserved: {cpu: "500m", memory: "1Gi", ephemeral-storage: "1Gi"}
warnings:
  --minimum-container-ttl-duration: a container's newest two instances are kept, with their logs
  systemCgroups: systemd starts each process in a cgroup, so none needs moving
  BuildCSIVolumes: these gates are for other components, or change only how stock does its work
checks:
- {ofNode: "{.status.capacity.pods}", want: "250"}
- {onNode: "find /sys/fs/cgroup -path '*kubepods*/pod*' -name pids.max -exec cat {} + | grep -m 1 -x 4096", want: "4096"}
# Half a CPU is 512 shares, or a weight of 20.
- {onNode: "cat /sys/fs/cgroup/cpu/system.slice/cpu.shares /sys/fs/cgroup/system.slice/cpu.weight 2>/dev/null | grep -cxE '512|20'", want: "1"}
