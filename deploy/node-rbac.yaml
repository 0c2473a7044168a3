# Lets Keelson do kube-proxy's work with the node's own identity.
#
# A node may already list Services and read its own Node, so this adds only
# EndpointSlices. system:node-proxier would also let every node read all Nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson:node-proxy
rules:
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keelson:node-proxy
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keelson:node-proxy
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: system:nodes
