# An AKS node on Ubuntu, with Azure CNI and rotated serving certificates. It has flags, and no configuration file.
# Sources: parts/linux/cloud-init/artifacts, pkg/agent/baker.go and e2e/node_config.go in github.com/Azure/AgentBaker, at
# 06836ee2. That has no kube-proxy, whose flags are those that users' listings of AKS clusters show.
kubelet:
- --enable-server
- --node-labels=agentpool=nodepool1,kubernetes.azure.com/agentpool=nodepool1,kubernetes.azure.com/mode=system
- --v=2
- --volume-plugin-dir=/etc/kubernetes/volumeplugins
- --kubeconfig
- /etc/kubernetes/kubelet.conf
- --bootstrap-kubeconfig
- /var/lib/kubelet/bootstrap-kubeconfig
- --runtime-request-timeout=15m
- --container-runtime-endpoint=unix:///run/containerd/containerd.sock
- --runtime-cgroups=/system.slice/containerd.service
- --cgroup-driver=systemd
- --address=0.0.0.0
- --anonymous-auth=false
- --authentication-token-webhook=true
- --authorization-mode=Webhook
- --cgroups-per-qos=true
- --client-ca-file=/etc/kubernetes/pki/ca.crt
- --cloud-provider=external
- --cluster-dns=10.96.0.10
- --cluster-domain=cluster.local
- --enforce-node-allocatable=pods
- --event-qps=0
- --eviction-hard=memory.available<750Mi,nodefs.available<10%,nodefs.inodesFree<5%
- --feature-gates=RotateKubeletServerCertificate=true
- --image-credential-provider-bin-dir=/var/lib/kubelet/credential-provider
- --image-credential-provider-config=/var/lib/kubelet/credential-provider-config.yaml
- --image-gc-high-threshold=85
- --image-gc-low-threshold=80
- --kube-reserved=cpu=100m,memory=1638Mi
- --max-pods=110
- --node-status-update-frequency=10s
- --pod-manifest-path=/etc/kubernetes/manifests
- --pod-max-pids=-1
- --protect-kernel-defaults=true
- --read-only-port=0
- --resolv-conf=/run/systemd/resolve/resolv.conf
- --rotate-certificates=true
- --rotate-server-certificates=true
- --tls-cipher-suites=TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305,TLS_RSA_WITH_AES_256_GCM_SHA384
kubeProxy:
- --conntrack-max-per-core=0
- --metrics-bind-address=0.0.0.0:10249
- --cluster-cidr=10.244.0.0/16
- --detect-local-mode=InterfaceNamePrefix
- --pod-interface-name-prefix=azv
- --v=3
files:
  /run/systemd/resolve/resolv.conf: "nameserver 127.0.0.1\nsearch aks.test\n"
  /var/lib/kubelet/credential-provider-config.yaml: |
    apiVersion: kubelet.config.k8s.io/v1
    kind: CredentialProviderConfig
    providers:
    - name: acr-credential-provider
      apiVersion: credentialprovider.kubelet.k8s.io/v1
      matchImages: ["*.azurecr.io", "*.azurecr.cn", "*.*.geo.azurecr.io"]
      defaultCacheDuration: 10m
      args: [/etc/kubernetes/azure.json]
  /var/lib/kubelet/credential-provider/acr-credential-provider: "#!/bin/false\n"
warnings:
  no --config: the flags set all three
checks:
- {ofNode: '{.metadata.labels.kubernetes\.azure\.com/mode}', want: system}
- {inPod: "grep -o aks.test /etc/resolv.conf", want: aks.test}
