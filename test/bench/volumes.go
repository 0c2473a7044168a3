package main

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"

	"keelson/test/bench/apipods"
	"keelson/test/harness/csi/rig"
	"keelson/test/harness/lab"
)

// withVolumes times pods whose bound claim must be attached, staged and published. The driver runs
// only meanwhile, so that it weighs on no other figure.
func (c *candidate) withVolumes(ctx context.Context) (err error) {
	alone := *c.api.Cluster
	alone.Nodes = []*lab.Node{c.node}
	driver, err := rig.Start(ctx, &alone)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, driver.Stop(ctx)) }()
	var detached errgroup.Group
	// Stock mounts only after its next report of the node's status, which comes every ten seconds.
	if err := spread(ctx, several(c.fewer(), c.plainPod), 10*time.Second, func(pod *v1.Pod) error {
		volume := rig.Volume{Namespace: apipods.Namespace, Claim: pod.Name}
		pod.Spec.Volumes = []v1.Volume{volume.Source()}
		pod.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: volume.Claim, MountPath: "/data"}}
		if err := driver.Provision(ctx, volume); err != nil {
			return err
		}
		if err := c.startAndRemove(ctx, volumeStart, none, pod); err != nil {
			return err
		}
		detached.Go(func() error { return driver.AwaitDetached(ctx, volume) })
		return nil
	}); err != nil {
		return err
	}
	return detached.Wait()
}
