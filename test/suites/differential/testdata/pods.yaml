# The pods that both nodes get. podCase in cases_test.go explains the fields and the defaults.
# The first pulls busybox for all. Those that wait for a timer come next, so that the rest run meanwhile.
- name: plain

# Back-offs and deadlines

- name: crash-loop
  spec: {containers: [{command: [sh, -c, "echo dying >/dev/termination-log; exit 3"]}]}
  want: Running CrashLoopBackOff
  events: [BackOff]
  loops: true
- name: always-restarts-success
  spec: {containers: [{command: ["true"]}]}
  want: Running CrashLoopBackOff
  events: [BackOff]
  loops: true
- name: init-crash-loop
  spec: {initContainers: [{command: ["false"]}]}
  want: Pending CrashLoopBackOff PodInitializing
  events: [BackOff]
  loops: true
- name: bad-command-loop
  spec: {containers: [{command: [/no/such/program]}]}
  want: Running CrashLoopBackOff
  events: [BackOff]
  loops: true
- name: image-missing
  spec: {containers: [{image: "registry.lab/cases/missing:1"}]}
  want: Pending ImagePullBackOff
  events: [BackOff]
  loops: true
- name: image-without-credentials
  spec: {containers: [{image: "registry.lab/private/refused:1"}]}
  want: Pending ImagePullBackOff
  events: [BackOff]
  loops: true
- name: deadline
  spec: {activeDeadlineSeconds: 30}
  want: Failed DeadlineExceeded Error

# Broken pods

- name: bad-command
  spec: {restartPolicy: Never, containers: [{command: [/no/such/program]}]}
  want: Failed StartError
- name: image-never-pulled
  spec: {containers: [{image: "registry.lab/cases/missing:2", imagePullPolicy: Never}]}
  want: Pending ErrImageNeverPull
- name: image-name-invalid
  spec: {containers: [{image: "registry.lab/UPPER:1"}]}
  want: Pending InvalidImageName
- name: env-key-missing
  spec: {containers: [{env: [{name: A, valueFrom: {configMapKeyRef: {name: settings, key: absent}}}]}]}
  want: Pending CreateContainerConfigError
- name: env-secret-missing
  spec: {containers: [{envFrom: [{secretRef: {name: absent}}]}, {}]}
  want: Pending CreateContainerConfigError ready
- name: volume-secret-missing
  spec:
    volumes: [{name: v, secret: {secretName: absent}}]
    containers: [{volumeMounts: [{name: v, mountPath: /v}]}]
  want: Pending ContainerCreating
  events: [FailedMount]
- name: volume-key-missing
  spec:
    volumes: [{name: v, configMap: {name: settings, items: [{key: absent, path: file}]}}]
    containers: [{volumeMounts: [{name: v, mountPath: /v}]}]
  want: Pending ContainerCreating
  events: [FailedMount]
- name: volume-host-path-wrong-type
  spec:
    volumes: [{name: v, hostPath: {path: /mnt/shared/file, type: Directory}}]
    containers: [{volumeMounts: [{name: v, mountPath: /v}]}]
  want: Pending ContainerCreating
  events: [FailedMount]
- name: subpath-variable-missing
  spec:
    volumes: [{name: v, emptyDir: {}}]
    containers: [{volumeMounts: [{name: v, mountPath: /v, subPathExpr: $(ABSENT)}]}]
  want: Pending CreateContainerConfigError
- name: user-root-refused
  spec: {securityContext: {runAsNonRoot: true}}
  want: Pending CreateContainerConfigError
- name: user-name-unverifiable
  spec: {containers: [{image: "registry.lab/cases/named-user:2", securityContext: {runAsNonRoot: true}}]}
  want: Pending CreateContainerConfigError
- name: user-unknown
  spec: {containers: [{image: "registry.lab/cases/unknown-user:1"}]}
  want: Pending CreateContainerError
- name: seccomp-profile-missing
  spec: {securityContext: {seccompProfile: {type: Localhost, localhostProfile: absent.json}}}
  want: Pending CreateContainerError
- name: runtime-handler-unknown
  spec: {runtimeClassName: unconfigured}
  want: Pending ContainerCreating
  events: [FailedCreatePodSandBox]
- name: init-never-ends
  spec: {initContainers: [{command: [sleep, "3600"]}]}
  want: Pending running PodInitializing
- name: init-fails
  spec: {restartPolicy: Never, initContainers: [{command: [sh, -c, exit 7]}, {}]}
  want: Failed Error PodInitializing PodInitializing
- name: sidecar-never-starts
  spec:
    initContainers:
    - {restartPolicy: Always, startupProbe: {tcpSocket: {port: 9}, periodSeconds: 2, failureThreshold: 1000}}
  want: Pending running PodInitializing
  events: [Unhealthy]

# Refused at admission

- name: refused-cpu
  spec: {containers: [{resources: {requests: {cpu: "10000"}}}]}
  want: Failed OutOfcpu
- name: refused-selector
  spec: {nodeSelector: {example.com/absent: label}}
  want: Failed NodeAffinity
- name: refused-sysctl
  spec: {securityContext: {sysctls: [{name: kernel.msgmax, value: "4096"}]}}
  want: Failed SysctlForbidden
- name: refused-os
  spec: {os: {name: windows}}
  want: Failed PodOSNotSupported

# Probes and hooks. A delay keeps the first probe from racing with the server.

- name: probes-pass
  spec:
    containers:
    - command: [httpd, -f, -p, "8080", -h, /etc]
      ports: [{name: web, containerPort: 8080}]
      startupProbe: {exec: {command: ["true"]}, periodSeconds: 2, timeoutSeconds: 20}
      readinessProbe: {httpGet: {port: web, path: /passwd}, initialDelaySeconds: 4, periodSeconds: 2, timeoutSeconds: 20}
      livenessProbe: {tcpSocket: {port: 8080}, initialDelaySeconds: 4, timeoutSeconds: 20}
- name: readiness-fails
  spec: {containers: [{readinessProbe: {tcpSocket: {port: 9}, periodSeconds: 2}}]}
  want: Running running
  events: [Unhealthy]
- name: liveness-fails
  spec:
    restartPolicy: Never
    containers: [{livenessProbe: {tcpSocket: {port: 9}, initialDelaySeconds: 3, periodSeconds: 1, failureThreshold: 1}}]
  want: Failed Error
  events: [Killing]
- name: startup-fails
  spec:
    restartPolicy: Never
    containers:
    - command: [sleep, "3600"]
      startupProbe: {tcpSocket: {port: 9}, initialDelaySeconds: 3, periodSeconds: 1, failureThreshold: 2, terminationGracePeriodSeconds: 1}
  want: Failed Error
  events: [Killing]
- name: readiness-gate
  spec: {readinessGates: [{conditionType: example.com/approved}]}
  want: Running ready
- name: hooks-pass
  spec:
    containers:
    - lifecycle: {postStart: {exec: {command: [touch, /tmp/started]}}, preStop: {httpGet: {port: 80, path: /drain}}}
    - lifecycle: {postStart: {sleep: {seconds: 1}}}
- name: post-start-fails
  spec: {restartPolicy: Never, containers: [{lifecycle: {postStart: {exec: {command: [sh, -c, "sleep 1; exit 1"]}}}}]}
  want: Failed Error
  events: [FailedPostStartHook]

# Changes to a running pod

- name: deleted-after-hook
  spec:
    containers:
    - command: [sh, -c, "trap 'exit 0' TERM; sleep 3600 & wait"]
      lifecycle: {preStop: {exec: {command: [sh, -c, "sleep 1; echo drained >/dev/termination-log"]}}}
  then: {delete: true}
  want: Succeeded Completed
- name: deleted-after-grace
  spec:
    terminationGracePeriodSeconds: 5
    containers: [{command: [sleep, "3600"], lifecycle: {preStop: {exec: {command: ["false"]}}}}]
  then: {delete: true}
  want: Failed Error
- name: image-changed
  then: {patch: {spec: {containers: [{name: app0, image: "registry.lab/cases/update:2"}]}}}
  want: Running ready+1
- name: resized
  spec: {containers: [{resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {cpu: 500m, memory: 64Mi}}}]}
  then:
    subresource: [resize]
    patch: {spec: {containers: [{name: app0, resources: {requests: {cpu: 20m}, limits: {cpu: 600m, memory: 96Mi}}}]}}
- name: debugged
  then:
    subresource: [ephemeralcontainers]
    patch:
      spec:
        ephemeralContainers:
        - {name: debugger, targetContainerName: app0, image: "registry.k8s.io/e2e-test-images/busybox:1.37.0-1", command: [sleep, "3600"]}
  want: Running ready running

# Restart policies, init containers, sidecars and termination messages

- name: never-mixed
  spec: {restartPolicy: Never, containers: [{name: z, command: ["true"]}, {name: a, command: [sh, -c, exit 42]}]}
  want: Failed Error Completed
- name: on-failure-succeeds
  spec: {restartPolicy: OnFailure, containers: [{command: ["true"]}]}
  want: Succeeded Completed
- name: on-failure-recovers
  spec:
    restartPolicy: OnFailure
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - command: [sh, -c, "if mkdir /v/tried; then exit 5; fi; exec sleep 3600"]
      volumeMounts: [{name: v, mountPath: /v}]
  want: Running ready+1
- name: one-of-two-finished
  spec: {restartPolicy: Never, containers: [{command: ["true"]}, {}]}
  want: Running Completed ready
- name: init-in-order
  report: cat /v/order
  spec:
    volumes: [{name: v, emptyDir: {}}]
    initContainers:
    - {name: second-by-name, command: [sh, -c, "sleep 1; echo one >>/v/order"], volumeMounts: [{name: v, mountPath: /v}]}
    - {name: first-by-name, command: [sh, -c, "echo two >>/v/order"], volumeMounts: [{name: v, mountPath: /v}]}
    containers: [{volumeMounts: [{name: v, mountPath: /v}]}]
- name: sidecar-runs
  spec:
    initContainers: [{restartPolicy: Always, ports: [{containerPort: 15001}]}, {}]
    containers: [{resources: {requests: {memory: 64Mi}}}]
- name: sidecar-stops-with-job
  spec: {restartPolicy: Never, initContainers: [{restartPolicy: Always}], containers: [{command: [sleep, "1"]}]}
  want: Succeeded Error Completed
- name: message-own-path
  spec:
    restartPolicy: Never
    containers: [{command: [sh, -c, "printf done >/tmp/result"], terminationMessagePath: /tmp/result, securityContext: {runAsUser: 1000}}]
  want: Succeeded Completed
- name: message-from-logs
  spec:
    restartPolicy: Never
    containers:
    - {command: [sh, -c, "seq 200; exit 1"], terminationMessagePolicy: FallbackToLogsOnError}
    - {command: [echo, unreported], terminationMessagePolicy: FallbackToLogsOnError}
  want: Failed Error Completed
- name: message-too-long
  report: seq 2000

# Commands and images

- name: command-from-image
  spec: {containers: [{image: "registry.lab/cases/entrypoint:1"}, {image: "registry.lab/cases/entrypoint:1", args: ["1800"]}]}
- name: command-expanded
  spec:
    containers:
    - command: [sh, -c, "exec sleep $(SECONDS)"]
      args: [$(WORD), $$(WORD), $(ABSENT), $(WORD)-$(WORD), $(unclosed, "", $(KUBERNETES_SERVICE_PORT)]
      workingDir: /var/www
      env: [{name: SECONDS, value: "3600"}, {name: WORD, value: two words}]
- name: terminal
  labels: {app: shell, example.com/tier: front}
  annotations: {example.com/note: "two\nlines"}
  spec: {containers: [{command: [cat], stdin: true, stdinOnce: true, tty: true}]}
- name: image-untagged
  spec: {containers: [{image: registry.lab/cases/untagged}]}
- name: image-private
  spec: {imagePullSecrets: [{name: absent}, {name: registry}], containers: [{image: "registry.lab/private/allowed:1"}]}

# Environment

- name: env-literal
  spec:
    enableServiceLinks: false
    automountServiceAccountToken: false
    containers:
    - env:
      - {name: FIRST, value: "one, $(LATER)"}
      - {name: LATER, value: "$(FIRST) and $$(FIRST)"}
      - {name: FIRST, value: again}
      - {name: odd.name-1, value: "ünïcode\nline"}
      - {name: NOTHING}
      - {name: KUBERNETES_SERVICE_HOST, value: overridden}
- name: env-keys
  spec:
    containers:
    - env:
      - {name: A, valueFrom: {configMapKeyRef: {name: settings, key: colour}}}
      - {name: B, valueFrom: {secretKeyRef: {name: login, key: user}}}
      - {name: C, valueFrom: {configMapKeyRef: {name: settings, key: absent, optional: true}}}
      - {name: D, valueFrom: {secretKeyRef: {name: absent, key: user, optional: true}}}
      - {name: E, value: $(A)-$(B)-$(C)-$(WEB_FRONT_SERVICE_HOST)}
- name: env-from
  spec:
    containers:
    - envFrom:
      - configMapRef: {name: settings}
      - secretRef: {name: login}
      - {prefix: P_, configMapRef: {name: settings}}
      - configMapRef: {name: absent, optional: true}
      env: [{name: user, value: not $(user)}]
- name: env-fields
  labels: {app: fields}
  annotations: {note: hello}
  spec:
    serviceAccountName: robot
    containers:
    - env:
      - {name: NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
      - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
      - {name: UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
      - {name: LABEL, valueFrom: {fieldRef: {fieldPath: "metadata.labels['app']"}}}
      - {name: NOTE, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['note']"}}}
      - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
      - {name: ACCOUNT, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}}
      - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
      - {name: HOST_IPS, valueFrom: {fieldRef: {fieldPath: status.hostIPs}}}
      - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
      - {name: POD_IPS, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}
- name: env-resources
  spec:
    containers:
    - resources: {requests: {cpu: 15m, memory: 20M}}
      env:
      - {name: CPU, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
      - {name: MILLI_CPU, valueFrom: {resourceFieldRef: {resource: requests.cpu, divisor: 1m}}}
      - {name: MEBIBYTES, valueFrom: {resourceFieldRef: {resource: requests.memory, divisor: 1Mi}}}
      - {name: NODE_CPU, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
      - {name: NODE_MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory}}}

# Volumes

- name: volume-empty-dirs
  report: stat -c '%n %a %u:%g' /disk /memory; stat -fc '%T %b' /memory
  spec:
    volumes: [{name: disk, emptyDir: {}}, {name: memory, emptyDir: {medium: Memory, sizeLimit: 2Mi}}, {name: unused, emptyDir: {}}]
    containers: [{volumeMounts: [{name: disk, mountPath: disk}, {name: memory, mountPath: /memory}]}]
- name: volume-config-map
  report: stat -Lc '%n %a %u:%g %s' /all /all/* /some/* /some/deep/*; ls /none; cat /all/* /some/deep/*
  spec:
    volumes:
    - {name: all, configMap: {name: settings}}
    - {name: some, configMap: {name: settings, defaultMode: 0440, items: [{key: colour, path: deep/a}, {key: blob, path: deep/b, mode: 0755}]}}
    - {name: none, configMap: {name: absent, optional: true}}
    containers: [{volumeMounts: [{name: all, mountPath: /all}, {name: some, mountPath: /some}, {name: none, mountPath: /none}]}]
- name: volume-secret
  report: stat -Lc '%n %a %u:%g' /v /v/*; stat -fc %T /v; readlink /v/user; cat /v/*
  spec:
    volumes: [{name: v, secret: {secretName: login, defaultMode: 0400}}]
    containers: [{volumeMounts: [{name: v, mountPath: /v}]}]
- name: volume-downward
  labels: {b: two, a: one}
  annotations: {note: "say \"hi\"\n"}
  report: cat /v/annotations /v/labels /v/name /v/memory
  spec:
    volumes:
    - name: v
      downwardAPI:
        items:
        - {path: annotations, fieldRef: {fieldPath: metadata.annotations}}
        - {path: labels, fieldRef: {fieldPath: metadata.labels}}
        - {path: name, fieldRef: {fieldPath: metadata.name}}
        - {path: memory, resourceFieldRef: {containerName: app0, resource: limits.memory, divisor: 1Ki}}
    containers: [{resources: {limits: {memory: 64Mi}}, volumeMounts: [{name: v, mountPath: /v}]}]
- name: volume-projected
  report: stat -Lc '%n %a %u:%g' /v/* /var/run/secrets/kubernetes.io/serviceaccount/*; cat /v/user /v/shade /v/namespace; test -s /v/token
  spec:
    securityContext: {runAsUser: 1000}
    volumes:
    - name: v
      projected:
        sources:
        - secret: {name: login}
        - configMap: {name: settings, items: [{key: colour, path: shade}]}
        - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
        - serviceAccountToken: {path: token, audience: vault, expirationSeconds: 600}
    containers: [{volumeMounts: [{name: v, mountPath: /v}]}]
- name: volume-fs-group
  report: touch /disk/new; stat -Lc '%n %a %u:%g' /disk /disk/new /secret /secret/* /var/run/secrets/kubernetes.io/serviceaccount/*
  spec:
    securityContext: {runAsUser: 1000, fsGroup: 2000}
    volumes: [{name: disk, emptyDir: {}}, {name: secret, secret: {secretName: login, defaultMode: 0400}}]
    containers: [{volumeMounts: [{name: disk, mountPath: /disk}, {name: secret, mountPath: /secret}]}]
- name: volume-host-paths
  report: cat /dir/file /file; stat -c '%n %a %F' /new-dir /new-file
  spec:
    volumes:
    - {name: dir, hostPath: {path: /mnt/shared}}
    - {name: file, hostPath: {path: /mnt/shared/file, type: File}}
    - {name: new-dir, hostPath: {path: /mnt/made/deep, type: DirectoryOrCreate}}
    - {name: new-file, hostPath: {path: /mnt/made-file, type: FileOrCreate}}
    containers:
    - volumeMounts:
      - {name: dir, mountPath: /dir, readOnly: true, recursiveReadOnly: IfPossible}
      - {name: file, mountPath: /file, readOnly: true}
      - {name: new-dir, mountPath: /new-dir, mountPropagation: HostToContainer}
      - {name: new-file, mountPath: /new-file}
- name: volume-local-claim
  report: cat /v/file; stat -c '%n %a %u:%g' /v /v/file; id
  spec:
    securityContext: {fsGroup: 2000, fsGroupChangePolicy: OnRootMismatch, supplementalGroups: [3000]}
    volumes: [{name: v, persistentVolumeClaim: {claimName: local}}]
    containers: [{volumeMounts: [{name: v, mountPath: /v}]}]
- name: volume-read-only-claim
  spec:
    volumes: [{name: v, persistentVolumeClaim: {claimName: host, readOnly: true}}]
    containers: [{volumeMounts: [{name: v, mountPath: /v}, {name: v, mountPath: /file, subPath: file}]}]
- name: volume-ephemeral-claim
  scheduled: true
  report: cat /v/file
  spec:
    volumes:
    - name: v
      ephemeral:
        volumeClaimTemplate:
          spec: {storageClassName: scratch-<namespace>, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
    containers: [{volumeMounts: [{name: v, mountPath: /v}]}]
- name: subpaths
  report: touch /part/a /named/b; find /whole | sort | xargs stat -c '%n %a'; cat /etc/app.conf
  spec:
    volumes: [{name: v, emptyDir: {}}, {name: settings, configMap: {name: settings}}]
    containers:
    - env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
      volumeMounts:
      - {name: v, mountPath: /whole}
      - {name: v, mountPath: /part, subPath: made/on/demand}
      - {name: v, mountPath: /named, subPathExpr: logs/$(POD)}
      - {name: settings, mountPath: /etc/app.conf, subPath: app.conf}
- name: own-hosts-file
  report: cat /etc/hosts
  spec:
    volumes: [{name: v, hostPath: {path: /mnt/shared/file}}]
    containers: [{volumeMounts: [{name: v, mountPath: /etc/hosts}]}]

# Security contexts

- name: users-layered
  spec:
    securityContext: {runAsUser: 1000, runAsGroup: 2000, runAsNonRoot: true, supplementalGroups: [4000, 3000]}
    containers: [{}, {securityContext: {runAsUser: 1001, runAsGroup: 2001}}]
- name: users-from-images
  spec:
    containers:
    - {image: "registry.lab/cases/numeric-user:1", securityContext: {runAsNonRoot: true}}
    - {image: "registry.lab/cases/named-user:1"}
- name: groups-strict
  report: id
  spec: {securityContext: {runAsUser: 65534, runAsGroup: 10, supplementalGroups: [20], supplementalGroupsPolicy: Strict}}
- name: restricted
  report: grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status
  spec:
    securityContext: {seccompProfile: {type: RuntimeDefault}}
    containers:
    - securityContext:
        capabilities: {drop: [ALL], add: [NET_BIND_SERVICE, CHOWN]}
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
- name: privileged
  spec:
    volumes: [{name: v, emptyDir: {}}]
    containers: [{securityContext: {privileged: true}, volumeMounts: [{name: v, mountPath: /v, mountPropagation: Bidirectional}]}]
- name: profiles-overridden
  spec:
    securityContext: {seccompProfile: {type: RuntimeDefault}, seLinuxOptions: {level: "s0:c1,c2"}}
    containers: [{securityContext: {seccompProfile: {type: Unconfined}, appArmorProfile: {type: Unconfined}, seLinuxOptions: {level: "s0:c3,c4"}}}]
- name: sysctls
  report: cat /proc/sys/kernel/shm_rmid_forced /proc/sys/net/ipv4/ip_local_port_range
  spec:
    securityContext:
      sysctls: [{name: kernel.shm_rmid_forced, value: "1"}, {name: net/ipv4/ip_local_port_range, value: 20000 30000}]
- name: user-namespace
  spec:
    hostUsers: false
    volumes: [{name: v, emptyDir: {}}]
    containers: [{securityContext: {procMount: Unmasked}, volumeMounts: [{name: v, mountPath: /v}]}]

# Namespaces, names and ports

- name: host-network
  report: hostname; cat /etc/hosts /etc/resolv.conf
  spec:
    hostNetwork: true
    hostAliases: [{ip: 192.0.2.1, hostnames: [alias]}]
    containers: [{ports: [{containerPort: 18080}]}]
- name: host-pid-and-ipc
  spec: {hostPID: true, hostIPC: true, hostUsers: true}
- name: shared-processes
  report: cat /proc/1/comm
  spec: {shareProcessNamespace: true}
- name: hostname-and-aliases
  report: hostname; cat /etc/hosts /etc/resolv.conf
  spec:
    hostname: web
    subdomain: headless
    setHostnameAsFQDN: true
    hostAliases: [{ip: 192.0.2.1, hostnames: [one, two]}, {ip: "2001:db8::1", hostnames: [three]}]
- name: dns-default
  spec: {dnsPolicy: Default}
- name: dns-none
  spec:
    dnsPolicy: None
    dnsConfig: {nameservers: [192.0.2.53], searches: [b.example, a.example], options: [{name: edns0}, {name: timeout, value: "2"}]}
- name: dns-merged-and-cut
  spec:
    hostNetwork: true
    dnsPolicy: ClusterFirstWithHostNet
    dnsConfig: {nameservers: [192.0.2.1, 192.0.2.2, 192.0.2.3], searches: [cluster.local, a.example], options: [{name: ndots, value: "1"}]}
  events: [DNSConfigForming]
- name: ports
  spec:
    containers:
    - ports:
      - {name: web, containerPort: 80, hostPort: 18081}
      - {containerPort: 53, hostPort: 18053, protocol: UDP, hostIP: 127.0.0.1}
      - {containerPort: 9090, protocol: SCTP}

# Resources

- name: qos-guaranteed
  spec:
    initContainers: [{resources: {limits: {cpu: 300m, memory: 64Mi}}}]
    containers: [{resources: {limits: {cpu: 250m, memory: 48Mi}}}]
- name: qos-burstable
  spec:
    containers:
    - resources: {requests: {cpu: 1m, memory: 100Mi, ephemeral-storage: 1Mi}, limits: {cpu: 1500m, memory: 200Mi}}
    - {}
- name: pod-level-resources
  spec:
    resources: {requests: {cpu: 50m, memory: 100Mi}, limits: {cpu: "1", memory: 200Mi}}
    containers: [{}, {resources: {requests: {cpu: 10m, memory: 20Mi}, limits: {memory: 64Mi}}}]
- name: node-critical
  spec: {priorityClassName: system-node-critical}
- name: runtime-class
  spec:
    runtimeClassName: heavy
    containers: [{resources: {requests: {cpu: 10m}, limits: {cpu: 500m, memory: 64Mi}}}]

# Features of later releases

- name: own-restart-policies
  since: 35
  spec:
    initContainers: [{restartPolicy: Never, command: ["true"]}]
    containers: [{restartPolicy: Never, command: ["false"]}, {restartPolicy: OnFailure, command: ["true"]}, {}]
  want: Running Completed Error Completed ready
- name: restart-rule
  since: 35
  spec:
    restartPolicy: Never
    volumes: [{name: v, emptyDir: {}}]
    containers:
    - command: [sh, -c, "[ -e /v/ran ] && exit 7; touch /v/ran; exit 42"]
      volumeMounts: [{name: v, mountPath: /v}]
      restartPolicy: Never
      restartPolicyRules: [{action: Restart, exitCodes: {operator: In, values: [42]}}]
  want: Failed Error+1
- name: restart-all
  since: 36
  spec:
    restartPolicy: Never
    volumes: [{name: v, emptyDir: {}}]
    initContainers: [{}, {restartPolicy: Always}]
    containers:
    - {}
    - command: [sh, -c, "[ -e /v/ran ] && exec sleep 3600; touch /v/ran; sleep 3; exit 42"]
      volumeMounts: [{name: v, mountPath: /v}]
      restartPolicy: Never
      restartPolicyRules: [{action: RestartAllContainers, exitCodes: {operator: In, values: [42]}}]
  want: Running Completed+1 ready+1 ready+1 ready+1
- name: restart-all-unmatched
  since: 36
  spec:
    containers:
    - command: ["true"]
      restartPolicy: Never
      restartPolicyRules: [{action: RestartAllContainers, exitCodes: {operator: NotIn, values: [0]}}]
  want: Succeeded Completed
- name: env-file
  since: 35
  spec:
    volumes: [{name: v, emptyDir: {}}]
    initContainers:
    - command:
      - sh
      - -c
      - printf "A='two\nlines' \043 note\nEMPTY=''\nA='later'\n" >/v/env
      volumeMounts: [{name: v, mountPath: /v}]
    containers:
    - env:
      - {name: A, valueFrom: {fileKeyRef: {volumeName: v, path: env, key: A}}}
      - {name: EMPTY, valueFrom: {fileKeyRef: {volumeName: v, path: env, key: EMPTY, optional: true}}}
      - {name: ABSENT, valueFrom: {fileKeyRef: {volumeName: v, path: env, key: ABSENT, optional: true}}}
      - {name: B, value: "$(A)!"}
    - env: [{name: EMPTY, valueFrom: {fileKeyRef: {volumeName: v, path: env, key: EMPTY}}}]
  want: Pending Completed ready CreateContainerConfigError
- name: hostname-override
  since: 35
  report: hostname; cat /etc/hosts
  spec: {hostname: web, subdomain: headless, hostnameOverride: custom.example}
- name: newer-safe-sysctls
  since: 37
  report: cat /proc/sys/net/ipv4/tcp_notsent_lowat /proc/sys/net/ipv4/tcp_slow_start_after_idle
  spec:
    securityContext: {sysctls: [{name: net.ipv4.tcp_notsent_lowat, value: "16384"}, {name: net.ipv4.tcp_slow_start_after_idle, value: "0"}]}
