# It logs ten numbered lines a second. The file "fill" asks for 300 kB more at once, and "exit" for its end.
# The next instance goes on with the next number.
metadata:
  name: writer
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: app
      image: registry.lab/library/busybox:latest
      workingDir: /state
      volumeMounts: [{name: state, mountPath: /state}]
      command:
        - sh
        - -c
        - |
          n=$(cat last 2>/dev/null || echo 0)
          line() { n=$((n + 1)); printf "%d %0$1d\n" $n 0; }
          until [ -e exit ]; do
            if [ -e fill ]; then
              for i in $(seq 300); do line 1000; done
              rm fill
            fi
            line 1
            sleep 0.1
          done
          line 1
          echo $n >last
          rm exit
  volumes: [{name: state, emptyDir: {}}]
