# Runs "keelson proxy" in place of kube-proxy, on the nodes that have the
# label keelson/proxy=daemonset. It waits while kube-proxy still runs there.
#
# It reads the ConfigMap kube-proxy, which kubeadm makes: config.conf is a
# KubeProxyConfiguration, and kubeconfig.conf has the API server's address and
# uses the pod's own token.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: keelson-proxy
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson:proxy
rules:
- apiGroups: [""]
  resources: [services, nodes]
  verbs: [list, watch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keelson:proxy
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keelson:proxy
subjects:
- kind: ServiceAccount
  name: keelson-proxy
  namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: keelson-proxy
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: keelson-proxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: keelson-proxy}
    spec:
      serviceAccountName: keelson-proxy
      priorityClassName: system-node-critical
      hostNetwork: true
      nodeSelector: {kubernetes.io/os: linux, keelson/proxy: daemonset}
      tolerations:
      - operator: Exists
      containers:
      - name: proxy
        # kube-proxy's image has the iptables programs. Keelson is a static
        # binary, and comes from the node.
        image: registry.k8s.io/kube-proxy:v1.34.3
        command:
        - /keelson
        - proxy
        - --config=/var/lib/kube-proxy/config.conf
        - --hostname-override=$(NODE_NAME)
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef: {fieldPath: spec.nodeName}
        resources:
          requests: {cpu: 10m, memory: 32Mi}
        securityContext: {privileged: true}
        volumeMounts:
        - {name: keelson, mountPath: /keelson, readOnly: true}
        - {name: config, mountPath: /var/lib/kube-proxy, readOnly: true}
        - {name: xtables-lock, mountPath: /run/xtables.lock}
        - {name: modules, mountPath: /lib/modules, readOnly: true}
        - {name: state, mountPath: /run/keelson}
      volumes:
      - name: keelson
        hostPath: {path: /usr/bin/keelson, type: File}
      - name: config
        configMap: {name: kube-proxy}
      - name: xtables-lock
        hostPath: {path: /run/xtables.lock, type: FileOrCreate}
      - name: modules
        hostPath: {path: /lib/modules}
      - name: state
        hostPath: {path: /run/keelson, type: DirectoryOrCreate}
