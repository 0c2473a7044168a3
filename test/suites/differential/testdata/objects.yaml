# What the pods refer to. It is applied once for each side, with the names in <> filled in.
apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: Namespace, metadata: {name: <namespace>}}
- {apiVersion: v1, kind: ServiceAccount, metadata: {name: robot, namespace: <namespace>}}
- apiVersion: v1
  kind: ConfigMap
  metadata: {name: settings, namespace: <namespace>}
  data: {colour: blue, app.conf: "a=1\nb=2\n", 1st-key: odd, EMPTY: ""}
  binaryData: {blob: YmluYXJ5Cg==}
- apiVersion: v1
  kind: Secret
  metadata: {name: login, namespace: <namespace>}
  stringData: {user: admin, colour: red}
- apiVersion: v1
  kind: Secret
  metadata: {name: registry, namespace: <namespace>}
  type: kubernetes.io/dockerconfigjson
  stringData:
    .dockerconfigjson: '{"auths": {"registry.lab": {"username": "lab", "password": "lab-password"}}}'
- apiVersion: v1
  kind: Service
  metadata: {name: web-front, namespace: <namespace>}
  spec:
    clusterIP: <service-ip>
    ports: [{name: http, port: 80}, {name: stats-in, port: 8125, protocol: UDP}]
- apiVersion: v1
  kind: Service
  metadata: {name: headless, namespace: <namespace>}
  spec: {clusterIP: None}
- apiVersion: node.k8s.io/v1
  kind: RuntimeClass
  metadata: {name: heavy}
  handler: test-handler
  overhead: {podFixed: {cpu: 20m, memory: 16Mi}}
- {apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: unconfigured}, handler: unconfigured}
- apiVersion: v1
  kind: PersistentVolume
  metadata:
    name: local-<namespace>
    annotations: {pv.beta.kubernetes.io/gid: "5555"}
  spec:
    storageClassName: local-<namespace>
    accessModes: [ReadWriteOnce]
    capacity: {storage: 1Mi}
    local: {path: /mnt/local}
    nodeAffinity:
      required:
        nodeSelectorTerms:
        - matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [<node>]}]
- apiVersion: v1
  kind: PersistentVolume
  metadata: {name: host-<namespace>}
  spec: {storageClassName: host-<namespace>, accessModes: [ReadWriteOnce], capacity: {storage: 1Mi}, hostPath: {path: /mnt/claimed}}
- apiVersion: v1
  kind: PersistentVolume
  metadata: {name: scratch-<namespace>}
  spec: {storageClassName: scratch-<namespace>, accessModes: [ReadWriteOnce], capacity: {storage: 1Mi}, hostPath: {path: /mnt/scratch}}
- apiVersion: v1
  kind: PersistentVolumeClaim
  metadata: {name: local, namespace: <namespace>}
  spec: {storageClassName: local-<namespace>, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
- apiVersion: v1
  kind: PersistentVolumeClaim
  metadata: {name: host, namespace: <namespace>}
  spec: {storageClassName: host-<namespace>, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
