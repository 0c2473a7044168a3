metadata:
  name: shipper
spec:
  terminationGracePeriodSeconds: 5
  containers:
    - name: syslog-ng
      image: registry.lab/addons/syslog-ng:1
      args: [--foreground, --stderr, --no-caps, --cfgfile=/syslog-ng.conf, --persist-file=/tmp/persist, --pidfile=/tmp/pid, --control=/tmp/control]
      volumeMounts:
        - {name: logs, mountPath: /var/log, readOnly: true}
        - {name: shipped, mountPath: /shipped}
  volumes:
    - {name: logs, hostPath: {path: /var/log}}
    - {name: shipped, hostPath: {path: /mnt/shipped, type: DirectoryOrCreate}}
