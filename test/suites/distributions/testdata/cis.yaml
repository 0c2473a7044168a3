# A kubeadm node that follows sections 4.2 and 4.3 of the CIS Kubernetes Benchmark 1.11.
# Source: cfg/cis-1.11/node.yaml in github.com/aquasecurity/kube-bench, at a73ce378.
kubelet: [--kubeconfig=/etc/kubernetes/kubelet.conf, --config=/var/lib/kubelet/cis.yaml]
kubeProxy: [--metrics-bind-address=127.0.0.1:10249, --cluster-cidr=10.244.0.0/16]
files:
  /var/lib/kubelet/cis.yaml: |
    apiVersion: kubelet.config.k8s.io/v1beta1
    kind: KubeletConfiguration
    clusterDNS: [10.96.0.10]
    clusterDomain: cluster.local
    authentication: {anonymous: {enabled: false}, x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}}
    authorization: {mode: Webhook}
    readOnlyPort: 0
    streamingConnectionIdleTimeout: 5m
    makeIPTablesUtilChains: true
    eventRecordQPS: 0
    tlsCertFile: /etc/kubernetes/pki/serving.crt
    tlsPrivateKeyFile: /etc/kubernetes/pki/serving.key
    rotateCertificates: true
    featureGates: {RotateKubeletServerCertificate: true}
    tlsCipherSuites:
    - TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256
    - TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384
    - TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305
    - TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256
    - TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384
    - TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305
    - TLS_RSA_WITH_AES_128_GCM_SHA256
    - TLS_RSA_WITH_AES_256_GCM_SHA384
    podPidsLimit: 1024
    seccompDefault: true
checks:
- {inPod: "grep ^Seccomp: /proc/self/status | xargs", want: "Seccomp: 2"}
- {onNode: "find /sys/fs/cgroup -path '*kubepods*/pod*' -name pids.max -exec cat {} + | grep -m 1 -x 1024", want: "1024"}
- {onNode: "cat /proc/net/tcp /proc/net/tcp6 | grep ':280F 0*:0000 0A' | wc -l", want: "0"} # nothing listens on 10255
- {onNode: "iptables -S KUBE-FIREWALL | head -n 1", want: -N KUBE-FIREWALL}
