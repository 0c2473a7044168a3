# What each node runs. The test fills in the words in capitals.
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {key: blue}}
---
{apiVersion: v1, kind: Secret, metadata: {name: password}, stringData: {key: hush}}
---
apiVersion: v1
kind: Secret
metadata: {name: registry}
type: kubernetes.io/dockerconfigjson
stringData:
  .dockerconfigjson: '{"auths": {"registry.lab": {"username": "REGISTRY_USER", "password": "REGISTRY_PASSWORD"}}}'
---
# Each run notes what it sees as it starts, and exits when /scratch/exit appears.
apiVersion: v1
kind: Pod
metadata: {name: volumes}
spec:
  nodeName: NODE_NAME
  securityContext: {runAsUser: 1000, fsGroup: 2000}
  containers:
  - name: app
    image: BUSYBOX_IMAGE
    command:
    - sh
    - -c
    - |
      trap 'exit 0' TERM
      for volume in scratch memory folder; do echo run >>/$volume/runs; done
      echo $COLOUR $(cat /config/key) $(cat /single) $(cat /secret/key) $(cat /projected/name) \
        $([ "$(wc -c </projected/token)" -gt 100 ] && echo token) $(grep -o volumes /etc/hosts) \
        $(wc -l </scratch/runs) $(wc -l </memory/runs) $(wc -l </folder/runs)
      until rm /scratch/exit 2>/dev/null; do sleep 1; done
    env: [{name: COLOUR, valueFrom: {configMapKeyRef: {name: settings, key: key}}}]
    resources: {requests: {cpu: 20m}}
    volumeMounts:
    - {name: config, mountPath: /config}
    - {name: config, mountPath: /single, subPath: key}
    - {name: secret, mountPath: /secret}
    - {name: projected, mountPath: /projected}
    - {name: scratch, mountPath: /scratch}
    - {name: scratch, mountPath: /folder, subPath: folder}
    - {name: memory, mountPath: /memory}
  volumes:
  - {name: config, configMap: {name: settings}}
  - {name: secret, secret: {secretName: password, defaultMode: 0440}}
  - {name: scratch, emptyDir: {sizeLimit: 10Mi}}
  - {name: memory, emptyDir: {medium: Memory}}
  - name: projected
    projected:
      defaultMode: 0400
      sources:
      - serviceAccountToken: {path: token, audience: vault}
      - downwardAPI: {items: [{path: name, fieldRef: {fieldPath: metadata.name}}]}
---
apiVersion: v1
kind: Pod
metadata: {name: sidecar}
spec:
  nodeName: NODE_NAME
  imagePullSecrets: [{name: registry}]
  initContainers:
  - {name: setup, image: BUSYBOX_IMAGE, command: ["true"]}
  - name: sidecar
    image: PEER_IMAGE
    args: [serve]
    restartPolicy: Always
    ports: [{containerPort: 8080, hostPort: 18080}]
    startupProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 1000}
    livenessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 1}
  containers:
  - name: app
    image: PRIVATE_IMAGE
    imagePullPolicy: IfNotPresent
    command: [sh, -c, "trap 'exit 0' TERM; until rm /exit 2>/dev/null; do sleep 1; done"]
    readinessProbe: {exec: {command: ["true"]}, periodSeconds: 2, timeoutSeconds: 60, failureThreshold: 1}
---
# It has an entry in the checkpoints of CPUs and sizes, and a range of user IDs.
apiVersion: v1
kind: Pod
metadata: {name: exclusive}
spec:
  nodeName: NODE_NAME
  hostUsers: false
  automountServiceAccountToken: false # older kernels cannot map the IDs of a tmpfs
  containers:
  - name: app
    image: BUSYBOX_IMAGE
    command: [sh, -c, "trap 'exit 0' TERM; sleep 3600 & wait"]
    resources: {limits: {cpu: EXCLUSIVE_CPU, memory: 64Mi}}
---
apiVersion: v1
kind: Pod
metadata: {name: finished}
spec:
  nodeName: NODE_NAME
  restartPolicy: Never
  containers:
  - name: app
    image: BUSYBOX_IMAGE
    command: [sh, -c, "echo run >>/mnt/finished; echo done"]
    volumeMounts: [{name: mnt, mountPath: /mnt}]
  volumes: [{name: mnt, hostPath: {path: /mnt}}]
---
apiVersion: v1
kind: Pod
metadata: {name: staying, labels: {app: backend}}
spec: {nodeName: NODE_NAME, containers: [{name: app, image: PEER_IMAGE, args: [serve]}]}
---
apiVersion: v1
kind: Pod
metadata: {name: leaving, labels: {app: backend}}
spec: {nodeName: NODE_NAME, containers: [{name: app, image: PEER_IMAGE, args: [serve]}]}
---
apiVersion: v1
kind: Service
metadata: {name: plain}
spec:
  type: NodePort
  selector: {app: backend}
  externalIPs: [EXTERNAL_IP]
  ports: [{name: tcp, port: 8080}, {name: udp, port: 8081, targetPort: 8080, protocol: UDP}]
---
apiVersion: v1
kind: Service
metadata: {name: sticky}
spec: {type: NodePort, selector: {app: backend}, sessionAffinity: ClientIP, ports: [{port: 8080}]}
---
apiVersion: v1
kind: Service
metadata: {name: empty}
spec: {type: NodePort, selector: {app: nothing}, ports: [{port: 8080}]}
