# An EKS node on Amazon Linux 2023, of 1.34.
# Sources: nodeadm/internal/kubelet in github.com/awslabs/amazon-eks-ami, at 81fec2e8. For kube-proxy, the add-on's
# ConfigMap as github.com/aws/containers-roadmap/issues/142 quotes it.
kubelet:
- --config=/etc/kubernetes/kubelet/config.json
- --config-dir=/etc/kubernetes/kubelet/config.json.d
- --kubeconfig=/etc/kubernetes/kubelet.conf
- --cloud-provider=external
- --hostname-override=node1
- --node-ip=172.30.0.11
- --runtime-cgroups=/runtime.slice/containerd.service
- --image-credential-provider-bin-dir=/etc/eks/image-credential-provider
- --image-credential-provider-config=/etc/eks/image-credential-provider/config.json
kubeProxy: [--v=2, --config=/var/lib/kube-proxy-config/config, "--hostname-override=$(NODE_NAME)"]
files:
  /etc/kubernetes/kubelet/config.json: |
    {
      "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
      "address": "0.0.0.0", "readOnlyPort": 0, "serverTLSBootstrap": true,
      "authentication": {
        "anonymous": {"enabled": false}, "webhook": {"enabled": true, "cacheTTL": "2m0s"},
        "x509": {"clientCAFile": "/etc/kubernetes/pki/ca.crt"}
      },
      "authorization": {"mode": "Webhook", "webhook": {"cacheAuthorizedTTL": "5m0s", "cacheUnauthorizedTTL": "30s"}},
      "tlsCipherSuites": [
        "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305",
        "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384", "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
        "TLS_RSA_WITH_AES_128_GCM_SHA256", "TLS_RSA_WITH_AES_256_GCM_SHA384"
      ],
      "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock", "serializeImagePulls": false,
      "cgroupDriver": "systemd", "cgroupRoot": "/", "kubeReservedCgroup": "/runtime", "systemReservedCgroup": "/system",
      "maxPods": 29, "kubeReserved": {"cpu": "70m", "memory": "574Mi", "ephemeral-storage": "1Gi"},
      "evictionHard": {"memory.available": "100Mi", "nodefs.available": "10%", "nodefs.inodesFree": "5%"},
      "clusterDNS": ["10.96.0.10"], "clusterDomain": "cluster.local", "hairpinMode": "hairpin-veth",
      "featureGates": {"RotateKubeletServerCertificate": true, "DynamicResourceAllocation": true, "MutableCSINodeAllocatableCount": true},
      "shutdownGracePeriod": "2m30s", "shutdownGracePeriodCriticalPods": "30s",
      "protectKernelDefaults": true, "providerID": "aws:///us-east-1a/i-0123456789abcdef0", "logging": {"verbosity": 2}
    }
  # The user's own settings.
  /etc/kubernetes/kubelet/config.json.d/40-nodeadm.conf: |
    {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "maxPods": 58}
  /etc/eks/image-credential-provider/config.json: |
    {
      "apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig",
      "providers": [{
        "name": "ecr-credential-provider", "apiVersion": "credentialprovider.kubelet.k8s.io/v1", "defaultCacheDuration": "12h0m0s",
        "matchImages": ["*.dkr.ecr.*.amazonaws.com", "*.dkr-ecr.*.on.aws", "*.dkr.ecr-fips.*.amazonaws.com", "public.ecr.aws"]
      }]
    }
  /etc/eks/image-credential-provider/ecr-credential-provider: "#!/bin/false\n"
  /var/lib/kube-proxy-config/config: |
    apiVersion: kubeproxy.config.k8s.io/v1alpha1
    kind: KubeProxyConfiguration
    mode: iptables
    bindAddress: 0.0.0.0
    healthzBindAddress: 0.0.0.0:10256
    metricsBindAddress: 127.0.0.1:10249
    clientConnection: {kubeconfig: /var/lib/kube-proxy/kubeconfig, contentType: application/vnd.kubernetes.protobuf, acceptContentTypes: "", qps: 5, burst: 10}
    clusterCIDR: ""
    configSyncPeriod: 15m0s
    conntrack: {maxPerCore: 32768, min: 131072, tcpCloseWaitTimeout: 1h0m0s, tcpEstablishedTimeout: 24h0m0s}
    iptables: {masqueradeAll: false, masqueradeBit: 14, minSyncPeriod: 0s, syncPeriod: 30s}
    ipvs: {excludeCIDRs: null, minSyncPeriod: 0s, scheduler: "", syncPeriod: 30s}
    nodePortAddresses: null
    oomScoreAdj: -998
    portRange: ""
    udpIdleTimeout: 250ms
warnings:
  udpIdleTimeout: kube-proxy no longer has that field either
checks:
- {ofNode: "{.status.capacity.pods} {.spec.providerID}", want: "58 aws:///us-east-1a/i-0123456789abcdef0"}
