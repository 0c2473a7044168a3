package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"

	"keelson/test/storage/rig"
)

// volumeSamples is small because stock takes up to ten seconds over each.
const volumeSamples = 4

// withVolumes times pods whose bound claim must be attached, staged and published. The driver runs
// only meanwhile, so that it weighs on no other figure.
func (b *bench) withVolumes(ctx context.Context, into *figures) (err error) {
	driver, err := rig.Start(ctx, b.cluster)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, driver.Stop(ctx)) }()
	var detached errgroup.Group
	for i := range volumeSamples {
		pod := b.newPod()
		volume := rig.Volume{Namespace: namespace, Claim: pod.Name}
		if err := driver.Provision(ctx, volume); err != nil {
			return err
		}
		pod.Spec.Volumes = []v1.Volume{volume.Source()}
		pod.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: volume.Claim, MountPath: "/data"}}
		// Stock mounts only after its next report of the node's status, which comes every ten seconds.
		// This spreads the pods over that beat.
		if err := sleep(ctx, 10*time.Second*time.Duration(i)/volumeSamples); err != nil {
			return err
		}
		pod, took, err := b.start(ctx, pod)
		if err != nil {
			return fmt.Errorf("with a CSI volume: %w", err)
		}
		into.volumeStart = append(into.volumeStart, took.Seconds())
		if _, err := b.remove(ctx, pod); err != nil {
			return err
		}
		detached.Go(func() error { return driver.AwaitDetached(ctx, volume) })
	}
	return detached.Wait()
}

// volumeVerdict fails a run in which Keelson starts pods with a volume too slowly.
func volumeVerdict(keelson, stock *figures) error {
	if ratio := quantile(keelson.volumeStart, 0.5) / quantile(stock.volumeStart, 0.5); ratio > startBudget {
		return fmt.Errorf("the median start of a pod with a CSI volume on Keelson is %.3f of stock's, and may be at most %.1f", ratio, startBudget)
	}
	return nil
}
