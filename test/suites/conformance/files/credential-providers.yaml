apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers:
- name: lab-credentials
  apiVersion: credentialprovider.kubelet.k8s.io/v1
  matchImages: [gcr.io/k8s-authenticated-test]
  defaultCacheDuration: 1m
