package agent

import (
	"context"

	"keelson/agent/resources/sizes"
)

// wireSizes keeps the checkpoints that a stock kubelet needs to take the node back.
func (a *Agent) wireSizes() error {
	book, err := sizes.Open(a.cfg.RootDir)
	if err != nil {
		return err
	}
	a.pods.machine.Sizes = book
	a.parts = append(a.parts, book.Run, func(ctx context.Context) error {
		// A pod may have gone while no agent ran, which shows only once every source is known.
		if pool := a.pods.pool; closed(ctx, pool.Settled()) {
			gone := book.Pods()
			for _, pod := range pool.Pods() {
				gone.Delete(pod.UID)
			}
			for uid := range gone {
				book.Forget(uid)
			}
		}
		return nil
	})
	return nil
}
