kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
networking:
  kubeProxyMode: none
  podSubnet: 10.244.0.0/16 # as in proxy.yaml
nodes:
  - role: control-plane
  - role: worker
  - role: worker
