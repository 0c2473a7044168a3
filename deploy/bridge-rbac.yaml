# Lets nodes that run with --pod-network=bridge keep routes to each other's pods, and nodes that
# enforce network policies read those and the pods and namespaces that they select.
#
# It lets every node read all objects of these kinds. With --network-policy=false, the rule for Nodes is enough.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson:bridge
rules:
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [pods, namespaces]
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
