#!/bin/sh
# Runs Debian's gVisor, which has no shim, under CRI-O. A container that joins its pod's gVisor would hold the pipes of
# CRI-O's start call and have no log, so each gets a gVisor of its own. That uses the pod's network namespace through
# the node's kernel: on new kernels, this version's own network stack takes every namespace for the node's and refuses.
for argument; do
	if [ "$previous" = --bundle ]; then
		sed -i 's/"io.kubernetes.cri-o.ContainerType"/"unusedContainerType"/' "$argument/config.json"
	fi
	previous=$argument
done
exec PROGRAM --network=host "$@"
