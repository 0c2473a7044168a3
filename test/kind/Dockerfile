# A kind node with Keelson in place of the kubelet and kube-proxy. Build it from the checkout's root.
ARG BASE=docker.io/kindest/node:v1.34.0@sha256:7416a61b42b1662ca6ca89f02028ac133a309a2a30ba309614e8ec94d976dc5a
FROM ${BASE}
RUN --mount=type=bind,target=/checkout sh /checkout/test/kind/convert.sh /
