# Lets nodes that run with --pod-network=bridge keep routes to each other's pods.
#
# It lets every node read all Node objects. A cluster of one node does not need it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson:bridge
rules:
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keelson:bridge
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keelson:bridge
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: system:nodes
