# A pod as a mesh's injector leaves it, with Istio's ports and user, and HAProxy in Envoy's place.
metadata:
  name: meshed
  labels: {app: meshed}
spec:
  terminationGracePeriodSeconds: 5
  initContainers:
    - name: redirect
      image: registry.lab/addons/netfilter:1
      securityContext:
        capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
      command:
        - sh
        - -ec
        - |
          iptables -t nat -A PREROUTING -p tcp ! --dport 15021 -j REDIRECT --to-ports 15006
          iptables -t nat -A OUTPUT -m owner --uid-owner 1337 -j RETURN
          iptables -t nat -A OUTPUT -p tcp ! -d 127.0.0.1 -j REDIRECT --to-ports 15001
    - name: proxy
      image: registry.lab/addons/haproxy:1
      restartPolicy: Always
      securityContext:
        runAsUser: 1337
        runAsGroup: 1337
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      startupProbe:
        httpGet: {port: 15021}
        periodSeconds: 1
        failureThreshold: 600
  containers:
    - name: app
      image: registry.lab/library/busybox:latest
      command:
        - sh
        - -c
        - cd /var/www; hostname | tee index.html ready >alive; httpd -p 8080; trap 'exit 0' TERM; sleep 3600 & wait
      startupProbe:
        httpGet: {port: 8080}
        periodSeconds: 1
        failureThreshold: 600
      readinessProbe:
        httpGet: {port: 8080, path: /ready}
        periodSeconds: 1
        timeoutSeconds: 60
        failureThreshold: 1
      livenessProbe:
        httpGet: {port: 8080, path: /alive}
        periodSeconds: 1
        timeoutSeconds: 60
        failureThreshold: 1
