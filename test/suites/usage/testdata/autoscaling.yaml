# metrics-server, with the rights that its own manifests give it, and a Deployment for it to scale.
apiVersion: v1
kind: ServiceAccount
metadata: {name: metrics-server, namespace: NAMESPACE}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: NAMESPACE}
rules:
- {apiGroups: [""], resources: [nodes/metrics], verbs: [get]}
- {apiGroups: [""], resources: [pods, nodes], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [get, list, watch]}
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: NAMESPACE}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: NAMESPACE}
subjects: [{kind: ServiceAccount, name: metrics-server, namespace: NAMESPACE}]
---
apiVersion: v1
kind: Pod
metadata: {name: metrics-server, namespace: NAMESPACE, labels: {app: metrics-server}}
spec:
  nodeName: node1
  serviceAccountName: metrics-server
  containers:
  - name: app
    image: registry.lab/metrics-server:lab
    command:
    - /metrics-server
    - --cert-dir=/tmp
    - --secure-port=4443
    - --kubelet-insecure-tls
    - --kubelet-preferred-address-types=InternalIP
    - --kubelet-use-node-status-port
    - --kubelet-request-timeout=8s
    - --metric-resolution=10s
    terminationMessagePolicy: FallbackToLogsOnError
    readinessProbe: {httpGet: {path: /readyz, port: 4443, scheme: HTTPS}, periodSeconds: 2, timeoutSeconds: 30}
---
apiVersion: v1
kind: Service
metadata: {name: metrics-server, namespace: NAMESPACE}
spec:
  selector: {app: metrics-server}
  ports: [{name: https, port: 443, targetPort: 4443}]
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1beta1.metrics.k8s.io}
spec:
  group: metrics.k8s.io
  version: v1beta1
  groupPriorityMinimum: 100
  versionPriority: 100
  insecureSkipTLSVerify: true
  service: {name: metrics-server, namespace: NAMESPACE}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: load, namespace: NAMESPACE}
spec:
  selector: {matchLabels: {app: load}}
  template:
    metadata: {labels: {app: load}}
    spec:
      nodeName: node1
      terminationGracePeriodSeconds: 1
      containers:
      - name: app
        image: BUSYBOX
        command: [sh, -c, "while :; do [ -e /switch/on ] || sleep 3; done"]
        resources: {requests: {cpu: 50m}, limits: {cpu: 100m}}
        volumeMounts: [{name: switch, mountPath: /switch}]
      volumes: [{name: switch, hostPath: {path: /mnt/NAMESPACE}}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: load, namespace: NAMESPACE}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: load}
  minReplicas: 1
  maxReplicas: 2
  metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}}]
  behavior: {scaleDown: {stabilizationWindowSeconds: 0}}
